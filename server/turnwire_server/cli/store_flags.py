"""The flags that name a config and its database, which every command that needs them shares."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from turnwire_server.cli.terminal import note

if TYPE_CHECKING:
    from turnwire_server.config import Config
    from turnwire_server.store.address import DatabaseAddress

ConfigFile = Annotated[Path | None, Parameter(help="The config. The default is turnwire.toml, if it is here.")]
McpConfig = Annotated[Path | None, Parameter(help="An `mcpServers` JSON file, whose servers join the config's.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class StoreFlags:
    """A command takes these flags with the parameter `store: StoreFlags = DEFAULT_STORE`."""

    config: ConfigFile = None
    db: Annotated[str | None, Parameter(metavar="PATH|URL")] = None
    """The database, or env:NAME. The default is the config's, or a file in your data folder."""

    def address(self, loaded: "Config | None" = None) -> "DatabaseAddress":
        """Of the database. The config is read only if it is needed and not yet `loaded`."""
        from turnwire_server.config import load_config
        from turnwire_server.store.address import DatabaseAddress

        return DatabaseAddress.from_argument(self.db) if self.db else (loaded or load_config(self.config)).db


DEFAULT_STORE = StoreFlags()


def say_which(address: "DatabaseAddress") -> None:
    """A command would seem to succeed on the wrong database: `--server` is easy to forget, and a restore leaves two."""
    note(f"Using {address}.")
