"""The pytest plugin. docs/testing.md describes its fixtures.

Pytest imports this at every start, so it stands outside both packages and loads them only for a test that asks.
"""

from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from turnwire import Client, SyncClient
    from turnwire_server.testing import ScriptedService


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "turnwire(config=PATH, mcp_config=PATH): the config and MCP file of a test, from the root folder"
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    """Adds the async fixture, once it is known which plugin will run it."""
    fixture = pytest.fixture
    if asyncio_plugin := session.config.pluginmanager.get_plugin("asyncio"):
        fixture = asyncio_plugin.fixture

    class AsyncFixtures:
        """The fixtures that need a plugin for async tests."""

        @fixture
        async def async_turnwire(
            self, request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
        ) -> AsyncIterator["ScriptedService[Client]"]:
            """As `turnwire`, with an async `.client`. It needs pytest-asyncio or AnyIO's plugin."""
            from turnwire_server.testing import async_scripted_service

            async with async_scripted_service(tmp_path_factory.mktemp("turnwire"), **_files(request)) as service:
                yield service

    session.config.pluginmanager.register(AsyncFixtures(), "turnwire-async")


@pytest.fixture
def turnwire(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator["ScriptedService[SyncClient]"]:
    """A real server on a new database, with a `.client` of it and the scripted `.model` behind it."""
    from turnwire_server.testing import scripted_service

    with scripted_service(tmp_path_factory.mktemp("turnwire"), **_files(request)) as service:
        yield service


def _files(request: pytest.FixtureRequest) -> dict[str, Path]:
    """The paths that the test's marker gives, by keyword."""
    marker = request.node.get_closest_marker("turnwire")
    if marker is None:
        return {}
    if marker.args or not marker.kwargs or marker.kwargs.keys() - {"config", "mcp_config"}:
        raise TypeError('write the marker as pytest.mark.turnwire(config="turnwire.toml"), or with mcp_config too')
    return {keyword: request.config.rootpath / Path(path) for keyword, path in marker.kwargs.items()}
