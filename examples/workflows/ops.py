"""Hosts the tools of disk-check.toml. In this folder, each in its own terminal:

turnwire serve
python ops.py
turnwire workflows run disk-check --server 127.0.0.1:7420
"""

import asyncio
import shutil
import sys
from contextlib import suppress

from turnwire import Client, Tier, tool


@tool(tier=Tier.READ_ONLY)
def disk_usage(path: str) -> dict[str, float]:
    """How full the disk that holds a path is."""
    usage = shutil.disk_usage(path)
    return {"percent": round(100 * usage.used / usage.total, 1), "free_gb": round(usage.free / 1e9, 1)}


@tool
def notify(message: str) -> str:
    """Tell the engineer on call."""
    print(f"ALERT: {message}", flush=True)
    return "sent"


async def main(address: str = "127.0.0.1:7420") -> None:
    async with Client(address) as client, client.host("ops", [disk_usage, notify]):
        print("Hosting the toolset ops. Ctrl-C stops.", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:]))
