"""The files in deploy/, with a real Prometheus and a server on PostgreSQL."""

import asyncio
import json
import math
import re
import shutil
import signal
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from scripts.fleet import Program, find, free_port
from tests.support import troubles
from tests.support.logs import until_logged
from tests.support.servers import ServerProcess
from tests.support.web import ANY_PORT, http_client
from turnwire import Client

pytestmark = pytest.mark.fleet
DEPLOY = Path(__file__).parents[3] / "deploy"
GET_PROMETHEUS = "apt-get install prometheus, or brew install prometheus"


@pytest.fixture
def deploy(tmp_path):
    """A copy of deploy/ with its secrets made."""
    copy = shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns("secrets"))
    subprocess.run([copy / "make-secrets"], check=True)
    return copy


def promtool(*arguments, text=None):
    done = subprocess.run([find("promtool", GET_PROMETHEUS), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus(Program):
    """It has the shipped config, but for where the replica is and how often it looks."""

    def __init__(self, deploy, target):
        self._config = deploy / "prometheus/prometheus.yml"
        settings = yaml.safe_load(self._config.read_text())
        settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        [job] = settings["scrape_configs"]
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [target]}]
        self._config.write_text(yaml.safe_dump(settings))
        self.address = f"127.0.0.1:{free_port()}"

    def prepare(self):
        self.command = [find("prometheus", GET_PROMETHEUS), f"--config.file={self._config}"]
        self.command += [f"--storage.tsdb.path={self.folder}/data", f"--web.listen-address={self.address}"]

    def is_ready(self):
        return "Server is ready" in self.log.read_text()

    async def query(self, expression):
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            response = await http.post(f"http://{self.address}/api/v1/query", data={"query": expression})
        return response.raise_for_status().json()["data"]["result"]

    async def until(self, expression):
        while not await self.query(expression):
            await asyncio.sleep(0.2)


def test_promtool_accepts_the_config_and_the_rules_fire_when_they_should(deploy):
    promtool("check", "config", deploy / "prometheus/prometheus.yml")
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))


async def test_prometheus_scrapes_the_shipped_config_and_every_query_has_data(deploy, db, model, tmp_path):
    def secret(name):
        return (deploy / "secrets" / name).read_text().strip()

    (deploy / "secrets/database_url").write_text(db)
    config = deploy / "config/turnwire.toml"
    config.write_text(f'default_model = "scripted:m"\n{config.read_text()}\n{troubles.CONFIG}\n{model.config()}')
    async with (
        ServerProcess(config, db, tmp_path / "server.log", http=ANY_PORT) as server,
        Client(server.address, token=secret("app_token")) as client,
        http_client(server, secret("metrics_token")) as http,
    ):
        with Prometheus(deploy, server.http_address) as prometheus:
            for count in (1, 2):  # A rate needs two samples that differ.
                await troubles.make_trouble(client, model)
                await prometheus.until(f'turnwire_waits{{turnwire_wait_kind="result"}} == {count}')
            promtool("check", "metrics", text=(await http.get("/metrics")).text)

            for panel in json.loads((deploy / "grafana/dashboard.json").read_text())["panels"]:
                for target in panel["targets"]:
                    expression = target["expr"].replace("$tenant", "default").replace("$__rate_interval", "5m")
                    values = [float(each["value"][1]) for each in await prometheus.query(expression)]
                    assert values and not any(map(math.isnan, values)), panel["title"]
                    assert any(values) or panel["title"] == "Backlog", panel["title"]

            rules = yaml.safe_load((deploy / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
            names = set(re.findall(r"\b(?:turnwire|gen_ai)_\w+", " ".join(rule["expr"] for rule in rules)))
            series = await prometheus.query('{job="turnwire"}')
            assert names <= {word for each in series for word in (*each["metric"], each["metric"]["__name__"])}

            config.write_text("[broken")
            server.process.send_signal(signal.SIGHUP)
            await until_logged(server, "reload_failed")
            for alert in ("TurnwireUnknownOutcome", "TurnwireDeadLetters", "TurnwireReloadFailed"):
                await prometheus.until(f'ALERTS{{alertname="{alert}"}}')

            pod = yaml.safe_load((deploy / "kubernetes/deployment.yaml").read_text())["spec"]["template"]["spec"]
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                assert (await http.get(pod["containers"][0][probe]["httpGet"]["path"])).status_code == 200
