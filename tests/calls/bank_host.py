"""`bank_host.py ADDRESS BANK_URL STYLE` hosts a refund tool. STYLE is "plain", "reconcile" or "defer"."""

import asyncio
import sys

import httpx

from turnwire import Client, Deferred, ToolContext, tool

address, bank_url, style = sys.argv[1:]


def look_up(context: ToolContext) -> str | None:
    return httpx.get(f"{bank_url}/{context.call_id}", trust_env=False).text or None


@tool(reconcile=look_up if style == "reconcile" else None)
def refund(cents: int, patience: float, context: ToolContext) -> str | Deferred:
    answer = httpx.post(f"{bank_url}/{context.call_id}", content=str(cents), timeout=patience, trust_env=False)
    return Deferred() if style == "defer" else answer.text


async def main():
    async with Client(address) as client, client.host("bank", [refund]) as bank:
        print("ready", flush=True)
        await bank.serve()


asyncio.run(main())
