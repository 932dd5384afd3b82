"""`refund_host.py ADDRESS LEDGER` hosts a refund tool that pays, says so, and never answers."""

import asyncio
import sqlite3
import sys

from turnwire import Client, ToolContext, tool


@tool
async def refund(cents: int, context: ToolContext) -> str:
    with sqlite3.connect(sys.argv[2]) as ledger:
        ledger.execute("INSERT INTO payments VALUES (?, ?)", (context.call_id, cents))
    print("paid", flush=True)
    await asyncio.Event().wait()
    return "paid"


async def main():
    async with Client(sys.argv[1]) as client, client.host("bank", [refund]) as bank:
        print("ready", flush=True)
        await bank.serve()


asyncio.run(main())
