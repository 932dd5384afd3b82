"""Reads what a server's process has logged."""

import asyncio
import json


def logged(server, event):
    lines = server.log.read_text().splitlines(keepends=True)
    entries = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]
    return [entry for entry in entries if entry.get("event") == event]


async def until_logged(server, event, count=1):
    """The newest line of this event, once there are `count` of them."""
    while len(entries := logged(server, event)) < count:
        assert server.process.returncode is None, server.log.read_text()
        await asyncio.sleep(0.02)
    return entries[-1]
