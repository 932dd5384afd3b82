"""Installs the released versions from git, so that tests can run them beside today's code."""

import sys
from functools import cache

import pytest

from tests.promises.compatibility.versions import RELEASES, ROOT, Version, install
from tests.promises.fleet.conftest import on_temporal, postgres, postgres_url, temporal  # noqa: F401


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """`installed(release)` gives its `Version`."""
    return cache(lambda release: install(release, tmp_path_factory.mktemp(str(release))))


@pytest.fixture(params=RELEASES, ids=str)
def release(request):
    return request.param


@pytest.fixture
def released(release, installed):
    return installed(release)


@pytest.fixture(scope="session")
def today():
    return Version(sys.executable, ROOT)


@pytest.fixture
def no_shared_stream(monkeypatch):
    """Has today's SDK make its requests as a released one does, for a test that talks to a released server."""
    monkeypatch.setattr("turnwire._connection.CARRIED", frozenset())
