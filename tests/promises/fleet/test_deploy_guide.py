"""The commands of docs/how-to/deploy.md. Plain processes stand in for the containers, with the same files."""

import asyncio
import base64
import json
import re
import shutil
import signal
import socket
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from scripts.fleet import find, free_port
from tests.docs.reader import Reader
from tests.languages.nginx import Balancer
from tests.support.logs import until_logged
from tests.support.servers import MODEL, ServerProcess
from tests.support.web import ANY_PORT
from turnwire import Client
from turnwire.testing import Gate, Reply

pytestmark = [pytest.mark.fleet, pytest.mark.timeout(300)]

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/how-to/deploy.md").read_text()
GET_KUBECTL = "brew install kubectl, or conda install -c conda-forge kubernetes-client"
IMAGE_ARGUMENTS = json.loads(re.search(r"(?m)^CMD (.*)", (ROOT / "deploy/Dockerfile").read_text())[1])
IMAGE_CONFIG = IMAGE_ARGUMENTS[IMAGE_ARGUMENTS.index("--config") + 1]
RELOAD = """for replica in $(docker compose ps --quiet turnwire); do docker exec "$replica" sh -c 'kill -HUP 1'; done"""
"""The image has no `kill` program, only the shell's. Process 1 is Docker's init, which passes the signal on."""


def commands(text):
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", text)
    return [line for block in blocks for line in block.replace("\\\n", "").splitlines()]


def section(heading):
    return re.search(rf"(?ms)^## {heading}\n(.*?)^## ", PAGE)[1]


def write(container, path, content):
    file = container / path.lstrip("/")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def replica_in(container, log):
    """It finds its database as the image's would: through the config, and the secret that that names."""
    return ServerProcess(container / IMAGE_CONFIG.lstrip("/"), None, log, http=ANY_PORT)


@pytest.fixture
def deploy(tmp_path, model):
    """A copy of deploy/, to whose config the reader has added a provider."""
    copy = shutil.copytree(ROOT / "deploy", tmp_path / "deploy", ignore=shutil.ignore_patterns("secrets"))
    with (copy / "config/turnwire.toml").open("a") as config:
        config.write(f"\n{model.config()}")
    return copy


def test_every_command_but_the_images_build_is_in_a_section_that_is_followed():
    build, *others = commands(PAGE)
    assert build.startswith("docker build") and others == commands(section("Compose") + section("Kubernetes"))


async def test_compose(deploy, db, model, tmp_path):
    compose = yaml.safe_load((deploy / "compose.yaml").read_text())
    service, container = compose["services"]["turnwire"], tmp_path / "container"
    replicas = [replica_in(container, tmp_path / f"{number}.log") for number in range(service["deploy"]["replicas"])]
    ports = {7420: free_port(), 7421: free_port()}
    replacements = {"localhost:7420": f"127.0.0.1:{ports[7420]}", IMAGE_CONFIG: str(replicas[0].config)}
    replacements["docker compose run --rm turnwire "] = "turnwire "

    async def up():
        (deploy / "secrets/database_url").write_text(db)
        for secret in service["secrets"]:
            write(container, secret["target"], (deploy / compose["secrets"][secret["source"]]["file"]).read_bytes())
        for volume in service["volumes"]:
            source, target, _ = volume.split(":")
            shutil.copytree(deploy / source, container / target.lstrip("/"))
        await asyncio.gather(*map(running.enter_async_context, replicas))
        running.enter_context(Balancer(deploy / "nginx.conf", replicas, ports))

    async def reload():
        for replica in replicas:
            replica.process.send_signal(signal.SIGHUP)
            await until_logged(replica, "reloaded")

    stand_ins = {"docker compose up --build --wait": up, RELOAD: reload}
    model.script = ["Hello from the fleet."]
    async with AsyncExitStack() as running, Reader(tmp_path, {"MODEL": MODEL}, replacements) as reader:
        for command in commands(section("Compose")):
            await (stand_ins.pop(command)() if command in stand_ins else reader.type(command))
        assert not stand_ins
        assert "Hello from the fleet." in reader.transcript and "runs are not held" in reader.transcript
        async with httpx.AsyncClient(trust_env=False) as http:
            assert (await http.get(f"http://127.0.0.1:{ports[7421]}/readyz")).status_code == 200

        # After a restore, the operator has to abort runs.
        stuck = Gate()
        model.script = [Reply("Stuck", hold=stuck)]
        async with Client(replicas[0].address, token=(deploy / "secrets/app_token").read_text().strip()) as app:
            run = await app.start("Hello", model=MODEL)
            await stuck.reached()
            operator = "TURNWIRE_TOKEN=$(cat secrets/operator_token) turnwire"
            await reader.type(f"{operator} runs abort {run.run_id} --server localhost:7420")


@pytest.fixture
def no_cluster(tmp_path):
    """A kubeconfig whose server refuses connections, so that no command can reach a cluster of the developer's."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = {
            "current-context": "none",
            "contexts": [{"name": "none", "context": {"cluster": "none"}}],
            "clusters": [{"name": "none", "cluster": {"server": f"http://127.0.0.1:{closed.getsockname()[1]}"}}],
        }
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        yield str(tmp_path / "kubeconfig")


async def test_kubernetes(deploy, db, no_cluster, tmp_path):
    find("kubectl", GET_KUBECTL)
    rendered, pod = tmp_path / "rendered.yaml", tmp_path / "pod"
    replacements = {"postgresql://turnwire:PASSWORD@db.example.com/turnwire": db, "apply -k": "kustomize"}
    replacements["create secret generic"] = "create secret generic --dry-run=client --output=yaml"
    async with Reader(tmp_path, {"KUBECONFIG": no_cluster}, replacements) as reader:
        for command in commands(section("Kubernetes")):
            await reader.type(f"(echo ---; {command}) >>{rendered}" if command.startswith("kubectl") else command)

    objects = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(rendered.read_text())}
    spec = objects["Deployment", "turnwire"]["spec"]["template"]["spec"]
    [container] = spec["containers"]
    assert "ANTHROPIC_API_KEY" in objects["Secret", container["envFrom"][0]["secretRef"]["name"]]["data"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    for volume in spec["volumes"]:
        if "configMap" in volume:
            for name, text in objects["ConfigMap", volume["configMap"]["name"]]["data"].items():
                write(pod, f"{mounts[volume['name']]}/{name}", text.encode())
        elif "secret" in volume:
            for name, encoded in objects["Secret", volume["secret"]["secretName"]]["data"].items():
                write(pod, f"{mounts[volume['name']]}/{name}", base64.b64decode(encoded))

    async with replica_in(pod, tmp_path / "pod.log") as replica, httpx.AsyncClient(trust_env=False) as kubelet:
        assert db.rpartition("/")[2] in (await until_logged(replica, "serving"))["message"]
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            response = await kubelet.get(f"http://{replica.http_address}{container[probe]['httpGet']['path']}")
            assert response.status_code == 200, probe
