"""The flags and the printing that every command that lists things shares."""

from collections.abc import AsyncIterable, Callable, Mapping
from typing import Annotated, TypeVar

from cyclopts import Parameter, validators
from google.protobuf.message import Message

from turnwire_server.cli.terminal import note, show_json, show_table

Item = TypeVar("Item", bound=Message)
Json = Annotated[bool, Parameter(help="Print one item a line, in protobuf JSON.")]
Limit = Annotated[int, Parameter(help="The most to list. 0 lists all.", validator=validators.Number(gte=0))]
Session = Annotated[str | None, Parameter(metavar="ID", help="Only this session's.")]
LIMIT = 50


async def show_list(
    items: AsyncIterable[Item], columns: Mapping[str, Callable[[Item], object]], *, json: bool, limit: int, empty: str
) -> None:
    """Prints up to `limit` items, as a table or as JSON. With none, it says `empty`."""
    rows: list[list[object]] = []
    listed = 0
    more = False
    async for item in items:
        if more := bool(limit) and listed == limit:
            break
        listed += 1
        if json:
            show_json(item)
        else:
            rows.append([cell(item) for cell in columns.values()])
    if rows:
        show_table(list(columns), rows)
    if more:
        note(f"These are the newest {limit}. --limit 0 lists all.")
    elif not listed and not json:
        note(empty)
