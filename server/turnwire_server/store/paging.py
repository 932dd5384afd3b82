"""Pages of stored messages, newest first by default, bounded by count and by bytes."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from turnwire_server.store.databases.base import Database, Row
from turnwire_server.util.errors import Refused, invalid

MAX_PAGE_BYTES = 1 << 20
SESSION_OF_USER = "session_id IN (SELECT session_id FROM sessions WHERE user_key = ?)"
"""A condition for `page`, on any table that has a `session_id`."""


def page_size(asked: int) -> int:
    """The size of page to give for the one that a request asks for."""
    if asked < 0:
        raise invalid("page_size", "it cannot be negative")
    return min(asked or 100, 1000)


def bad_page_token() -> Refused:
    return invalid("page_token", "it did not come from an earlier page")


def number_in(text: str, otherwise: Exception) -> int:
    """The whole number that a part of a token or of an id holds."""
    if not (text.isascii() and text.isdigit() and len(text) < 18):
        raise otherwise
    return int(text)


def how_many_fit(sizes: Sequence[int]) -> int:
    """How many rows of these sizes make a page, which ends with the one that fills it."""
    return min(len(sizes), 1 + sum(total < MAX_PAGE_BYTES for total in accumulate(sizes)))


async def page(
    database: Database,
    table: str,
    columns: Sequence[str],
    where: Mapping[str, object],
    size: int,
    token: str,
    *,
    ascending: bool = False,
) -> tuple[Sequence[Row], str]:
    """Rows of `columns`, whose first is the time-ordered id, followed by `info`.

    `where` maps a column to its value or to a tuple of values, or a condition with a `?` to what stands there.
    None matches anything.
    """
    size = page_size(size)
    order = columns[0]
    beyond, direction = (f"{order} > ?", "ASC") if ascending else (f"{order} < ?", "DESC")
    tests = {_condition(test, value): value for test, value in where.items() if value is not None}
    if token:
        if not (token.isascii() and token.isidentifier() and "_" in token):
            raise bad_page_token()
        # A database uses only one bound to begin its scan.
        tests[beyond] = (max if ascending else min)(token, str(tests.get(beyond, token)))

    async def select(what: str) -> Sequence[Row]:
        values = [each for value in tests.values() for each in (value if isinstance(value, tuple) else [value])]
        conditions = " AND ".join(tests).replace("?", "${}").format(*range(1, len(values) + 1))
        sql = f"SELECT {what} FROM {table} WHERE info IS NOT NULL AND {conditions} ORDER BY {order} {direction}"
        return await database.query(f"{sql} LIMIT {size + 1}", *values)

    if not (sizes := await select(f"{order}, length(info)")):
        return [], ""
    count = how_many_fit([length for _, length in sizes[:size]])
    # By id and not by count, so that a row written between the two reads pushes none off the page.
    last = sizes[count - 1][0]
    tests.pop(beyond, None)
    tests |= {f"{order} <= ?": max(sizes[0][0], last), f"{order} >= ?": min(sizes[0][0], last)}
    return await select(f"{', '.join(columns)}, info"), last if len(sizes) > count else ""


def _condition(test: str, value: object) -> str:
    if isinstance(value, tuple):
        return f"{test} IN ({', '.join('?' * len(value))})"
    return test if "?" in test else f"{test} = ?"
