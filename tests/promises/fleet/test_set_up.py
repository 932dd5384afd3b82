"""Mistakes in setting a fleet up. These need neither service."""

import sys

import pytest

from scripts import fleet
from tests.support.stores import open_database
from turnwire_server.util.errors import ConfigError


@pytest.fixture
def db(tmp_path):
    return tmp_path / "turnwire.db"


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ("", "set db to a postgresql:// URL"),
        ('address = "http://127.0.0.1:7233"', "temporal.address: write it as HOST:PORT"),
        ('certificate = "client.pem"', "certificate and private_key together"),
        ('queue = "q"', "temporal.queue: unknown key"),
    ],
)
async def test_a_bad_section_names_its_cause(serve, section, cause):
    with pytest.raises(ConfigError, match=cause):
        await serve(f"[temporal]\n{section}")


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "turnwire_server.store.databases.postgres", raising=False)
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    with pytest.raises(ConfigError, match="needs asyncpg; install Turnwire with its extra, `fleet`"):
        await open_database(f"postgresql://127.0.0.1:{fleet.free_port()}/none")


def test_a_missing_program_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(fleet.CannotStart, match="conda-forge temporalio-cli"):
        fleet.Temporal()
