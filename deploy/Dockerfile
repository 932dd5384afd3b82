# From the root of the repository: docker build -f deploy/Dockerfile -t turnwire:0.1.0 .
FROM python:3.13-slim AS build
# For a cloud's own identity, add its extra: fleet,bedrock
ARG EXTRAS=fleet
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY client/turnwire client/turnwire
COPY server/pytest_turnwire server/pytest_turnwire
COPY server/turnwire_server server/turnwire_server
RUN python -m venv /opt/turnwire \
    && /opt/turnwire/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM python:3.13-slim
COPY --from=build /opt/turnwire /opt/turnwire
RUN install -d -o 10001 -g 10001 -m 700 /var/lib/turnwire
# With no `db` in the config, the store is /var/lib/turnwire/turnwire.db.
ENV PATH=/opt/turnwire/bin:$PATH XDG_DATA_HOME=/var/lib HOME=/tmp
USER 10001:10001
WORKDIR /var/lib/turnwire
EXPOSE 7420 7421
HEALTHCHECK --interval=10s --start-period=60s \
    CMD ["python", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 7421); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["turnwire"]
CMD ["serve", "--config", "/etc/turnwire/config/turnwire.toml", "--listen", "0.0.0.0:7420", "--http", "0.0.0.0:7421"]
