import json
import sys
from pathlib import Path

import pytest

from tests.admin.conftest import db  # noqa: F401
from tests.promises.effects.shop import Bank
from tests.promises.fleet.conftest import postgres, postgres_url  # noqa: F401
from tests.support.mcp_servers import HttpServer


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture(scope="session")
def mcp_bank(tmp_path_factory):
    """A real MCP server. `paid(order)` counts what its own ledger has."""
    ledger = tmp_path_factory.mktemp("bank") / "ledger"
    ledger.touch()
    with HttpServer([sys.executable, str(Path(__file__).with_name("mcp_bank.py")), str(ledger)]) as server:
        server.paid = lambda order: list(map(json.loads, ledger.read_text().splitlines())).count(order)
        yield server
