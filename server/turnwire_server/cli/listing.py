"""The flags and the printing that every command that lists things shares."""

from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from cyclopts import Parameter, validators
from google.protobuf.message import Message

from turnwire import Client
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.terminal import note, show_json, show_table

Item = TypeVar("Item", bound=Message)
Columns = Mapping[str, Callable[[Item], object]]
"""By heading, what gives an item's cell."""
Json = Annotated[bool, Parameter(help="Print one item a line, in protobuf JSON.")]
Session = Annotated[str | None, Parameter(metavar="ID", help="Only this session's.")]


def show_list(items: Sequence[Item], columns: Columns[Item], *, json: bool = False, empty: str = "") -> None:
    """Prints items as a table or as JSON. With none, it says `empty`, or else prints only the headings."""
    if json:
        for item in items:
            show_json(item)
    elif items or not empty:
        show_table(list(columns), ([cell(item) for cell in columns.values()] for item in items))
    else:
        note(empty)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Listing:
    """A command whose list may be long takes these flags with the parameter `listing: Listing = NEWEST`."""

    limit: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 50
    """The most to list. 0 lists all."""
    json: Json = False
    target: Target = EMBEDDED

    async def show(
        self, fetch: Callable[[Client], AsyncIterable[Item]], columns: Columns[Item], empty: str
    ) -> list[Item]:
        """As `show_list`, for up to `limit` items. JSON is printed as it comes. Returns the table's items."""
        for_table: list[Item] = []
        listed = 0
        more = False
        async with connect(self.target) as client:
            async for item in fetch(client):
                if more := bool(self.limit) and listed == self.limit:
                    break
                listed += 1
                if self.json:
                    show_json(item)
                else:
                    for_table.append(item)
        show_list(for_table, columns, json=self.json, empty=empty)
        if more:
            note(f"These are the newest {self.limit}. --limit 0 lists all.")
        return for_table


NEWEST = Listing()
