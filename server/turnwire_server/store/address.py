"""Names a database, as the config's `db` and the flag `--db` do."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from turnwire_server.util.errors import ConfigError
from turnwire_server.util.settings import from_environment

_MEANT_FOR_A_SERVER = re.compile(r"://|^\w\w+:.*@|\b(host|dbname|password)\s*=")
_HOST = r"([\w.-]*|\[[\da-f:]+\])(:\d+)?"
_WELL_FORMED_URL = re.compile(rf"\w+://([^/?#]*@)?(?P<hosts>{_HOST}(,{_HOST})*)(/(?P<name>[\w.-]*))?(\?[^@]*)?")


@dataclass(frozen=True)
class DatabaseAddress:
    """A SQLite `file`, or else a PostgreSQL `url`. As text it never shows a password."""

    file: Path | None
    url: str = field(default="", repr=False)
    variable: str = field(default="", compare=False)
    """The "env:NAME" that it was given as, if any."""

    @classmethod
    def parse(cls, text: str, folder: Path = Path()) -> Self:
        """A relative path starts at `folder`. Raises ValueError, which does not quote the text."""
        if text.startswith(("postgresql://", "postgres://")):
            return cls(None, text)
        if _MEANT_FOR_A_SERVER.search(text):
            raise ValueError("give a path, or PostgreSQL's address as a URL, which must begin with postgresql://")
        if text == ":memory:":
            raise ValueError("the database cannot be in memory; give the path of a file, which may be a temporary one")
        return cls(folder / Path(text).expanduser())

    @classmethod
    def from_argument(cls, given: str | Path) -> Self:
        """It may also be "env:NAME", which keeps a password out of the list of processes."""
        text = str(given)
        try:
            address = cls.parse(from_environment(text))
        except ValueError as error:
            raise ConfigError(str(error)) from None
        return replace(address, variable=text) if text.startswith("env:") else address

    @property
    def flag(self) -> str:
        """What to give `--db` in a command that we suggest."""
        return self.variable or str(self.file or "URL")

    def __str__(self) -> str:
        if self.file:
            return str(self.file)
        # In a malformed URL, any part may be the password.
        url = _WELL_FORMED_URL.fullmatch(self.url)
        details = [url["name"], url["hosts"] and f"on {url['hosts']}"] if url else []
        return " ".join(filter(None, ["the PostgreSQL database", *details]))
