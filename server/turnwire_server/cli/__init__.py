"""The command line, a client of the service."""

import asyncio
import signal
import sys
from pathlib import Path

import uvloop
from cyclopts import App

from turnwire_server.app import Server
from turnwire_server.config import load_config
from turnwire_server.errors import ConfigError

app = App(name="turnwire")


@app.command
def serve(
    *, config: Path | None = None, listen: str | None = None, db: str | None = None, insecure: bool = False
) -> None:
    async def until_stopped() -> None:
        stop = asyncio.Event()
        for each in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(each, stop.set)
        async with Server(load_config(config), db=db, listen=listen, insecure=insecure) as server:
            print(f"Turnwire is listening on {server.address}", flush=True)
            await stop.wait()

    uvloop.run(until_stopped())


def main() -> None:
    try:
        app()
    except ConfigError as error:
        sys.exit(f"turnwire: {error}")
