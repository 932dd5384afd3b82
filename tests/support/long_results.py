"""A long CSV, the code that totals it, and ways to have a model read it."""

from tests.support.events import replay, results
from tests.support.stores import opened
from turnwire import text_of
from turnwire.testing import Call

TEN_MB = 345_000
"""In rows."""


def table(rows=6000):
    """Over the 100,000 characters that a model is shown, and its exact total."""
    lines = (f"{row},{row % 1000}.{row % 100:02},customer {row}\n" for row in range(rows))
    cents = sum(row % 1000 * 100 + row % 100 for row in range(rows))
    return "id,amount,note\n" + "".join(lines), f"{cents // 100}.{cents % 100:02}"


CSV, TOTAL = table()
MIDDLE = "3000,0.00,customer 3000"


def code(source):
    return Call("run_code", {"code": source})


def total(of="result(1)"):
    rows = f"csv.DictReader({of}.splitlines())"
    return code(f"import csv\nfrom decimal import Decimal\nsum(Decimal(row['amount']) for row in {rows})")


def read(n=1, name="read_result", **arguments):
    return Call(name, {"n": n, **arguments})


async def answers(client, model, calls, session_id="", **options):
    """What a model gets for these calls, one in each step of a new turn."""
    model.script = [*calls, "Done."]
    result = await client.ask("Go on.", session_id=session_id, **{"builtin_tools": ["run_code"]} | options)
    assert result.text == "Done.", result.receipt
    return [text_of(each.content) for each in results(await replay(client, result.session_id))[-len(calls) :]]


async def summarise(client, model, session_id):
    """Compacts until the model's history has no result."""
    model.script = lambda _: "Noted."
    for _ in range(3):
        await client.ask("Filler. " * 600, session_id=session_id)
    while not (await client.compact_session(session_id)).compacted.summary:
        pass


async def stored_bytes(db):
    """Of the log, the files, the snapshots and the search index."""
    columns = {"session_log": "records", "files": "data", "snapshots": "data", "search_text": "folded"}
    async with opened(db) as database:
        sizes = [await database.query(f"SELECT sum(length({each})) FROM {name}") for name, each in columns.items()]
    return sum(size or 0 for [(size,)] in sizes)
