import pytest

from tests.runs.conftest import plugged  # noqa: F401
from tests.support.long_results import CSV
from turnwire import Tier, tool
from turnwire.testing import Call


@pytest.fixture
def export():
    return tool(lambda: CSV, name="export", tier=Tier.READ_ONLY)


@pytest.fixture
def exported(model, export):
    """`await exported(client)` gives a session whose first result is the CSV."""

    async def start(client, **options):
        model.script = [Call("export"), "Done."]
        return (await client.ask("Export.", **{"tools": [export]} | options)).session_id

    return start
