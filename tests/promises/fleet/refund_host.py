"""A tool host for test_races.py: python -m tests.promises.fleet.refund_host SERVER BANK_PORT"""

import asyncio
import os
import sys

from turnwire import Client, Tier, tool


@tool(tier=Tier.ALWAYS_CONFIRM, once_per=["order_id"])
async def refund(order_id: int | str, reason: str) -> str:
    """Pay an order's price back."""
    reader, writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[2]))
    writer.write(f"{os.getpid()} {order_id}\n".encode())
    receipt = await reader.readuntil()
    writer.close()
    return receipt.decode()


async def main():
    async with Client(sys.argv[1], token="shop") as client, client.host("shop", [refund]):
        print("ready", flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main())
