# Two replicas behind nginx, with PostgreSQL, Prometheus and Grafana. docs/how-to/deploy.md has the steps.
# Nothing here speaks TLS, so the ports are published on loopback only.
name: turnwire

services:
  turnwire:
    image: turnwire:0.1.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    deploy:
      replicas: 2
    restart: unless-stopped
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 35s
    environment: [ANTHROPIC_API_KEY, OPENAI_API_KEY]
    volumes: ["./config:/etc/turnwire/config:ro"]
    secrets:
      - { source: database_url, target: /etc/turnwire/secrets/database_url }
      - { source: app_token, target: /etc/turnwire/secrets/app_token }
      - { source: operator_token, target: /etc/turnwire/secrets/operator_token }
      - { source: metrics_token, target: /etc/turnwire/secrets/metrics_token }
    depends_on:
      postgres: { condition: service_healthy }

  balancer:
    image: nginx:1.28
    restart: unless-stopped
    ports: ["127.0.0.1:7420:7420", "127.0.0.1:7421:7421"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    depends_on:
      turnwire: { condition: service_healthy }

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: turnwire
      POSTGRES_PASSWORD_FILE: /run/secrets/database_password
    secrets: [database_password]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # By TCP, since the image sets a new database up through a server that listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, turnwire]
      interval: 2s
      retries: 30

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    command: [--config.file=/etc/turnwire/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes: ["./prometheus:/etc/turnwire/prometheus:ro", "prometheus:/prometheus"]
    secrets:
      - { source: metrics_token, target: /etc/turnwire/secrets/metrics_token }

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
    secrets: [grafana_password]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/turnwire.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/turnwire.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/turnwire.json:ro

volumes:
  postgres:
  prometheus:

secrets:
  app_token: { file: secrets/app_token }
  operator_token: { file: secrets/operator_token }
  metrics_token: { file: secrets/metrics_token }
  database_url: { file: secrets/database_url }
  database_password: { file: secrets/database_password }
  grafana_password: { file: secrets/grafana_password }
