"""Installs the released version from git, so that tests can run it beside today's code."""

import sys

import pytest

from tests.compatibility.versions import Version, install_released
from tests.fleet.conftest import on_temporal, postgres, postgres_url, temporal  # noqa: F401


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return install_released(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def today():
    return Version(sys.executable)
