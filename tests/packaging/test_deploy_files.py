"""What must agree between the files in deploy/ and the rest of the project."""

import re
import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def test_the_image_is_given_every_package_of_the_wheel():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    lines = re.findall(r"(?m)^COPY (?!--from)(.*) \S+$", (DEPLOY / "Dockerfile").read_text())
    copied = {source for line in lines for source in line.split()}
    assert copied == set(re.findall(r"(?m)^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text()))
    assert copied >= set(wheel["packages"])
    assert all((ROOT / source).exists() for source in copied)


def test_compose_and_kubernetes_wait_for_the_drain():
    needed = tomllib.loads((DEPLOY / "config/turnwire.toml").read_text())["timeouts"]["drain"] + 10
    pod = yaml.safe_load((DEPLOY / "kubernetes/deployment.yaml").read_text())["spec"]["template"]["spec"]
    sleep = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] - sleep >= needed
    service = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["turnwire"]
    assert int(service["stop_grace_period"].removesuffix("s")) >= needed
