"""`turnwire serve`: runs the server until a signal, and then drains it."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from turnwire_server.cli.store_flags import DEFAULT_STORE, McpConfig, StoreFlags
from turnwire_server.cli.terminal import show
from turnwire_server.util.log_fields import log_fields

if TYPE_CHECKING:
    from turnwire_server.app import Server
    from turnwire_server.store.address import DatabaseAddress

OPEN_FILES = 1 << 16
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
logger = logging.getLogger(__name__)


def serve(
    *,
    store: StoreFlags = DEFAULT_STORE,
    listen: Annotated[str | None, Parameter(metavar="HOST:PORT")] = None,
    http: Annotated[str | None, Parameter(metavar="HOST:PORT")] = None,
    mcp_config: McpConfig = None,
    insecure: bool = False,
    log_level: Literal["debug", "info", "warning", "error"] = "info",
    log_format: Literal["json", "text"] = "json",
) -> None:
    """Start the server.

    Parameters
    ----------
    listen
        The default is the config's, or 127.0.0.1:7420. Port 0 takes a free one.
    http
        Serve HTTP too, at this address. The default is the config's `http_listen`, or no HTTP.
    insecure
        Listen beyond loopback although the config asks callers for no credentials.
    log_level
        The log is on stderr.
    log_format
        Each line of the log is a JSON object, or text with `name=value` fields.
    """
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: None)  # One that comes before the config is read asks for nothing.
    from turnwire_server.app import Server
    from turnwire_server.cli import connecting, logs
    from turnwire_server.config import DEFAULT_FILE, Config
    from turnwire_server.telemetry import from_environment

    # A default file that has gone by the time of a reload is an error, and not an empty config.
    file = store.config or (DEFAULT_FILE if DEFAULT_FILE.is_file() else None)
    warnings: list[str] = []
    settings = connecting.load(file, mcp_config, warn=warnings.append)
    log = logs.for_operators(settings, log_level, log_format)
    for warning in warnings:
        logger.warning(warning)

    def read_again() -> Config:
        new = connecting.load(file, mcp_config, warn=logger.warning)
        log.hide_secrets_of(new)
        return new

    with closing(from_environment(serving=True)) as telemetry:
        server = Server(settings, db=store.db, listen=listen, http=http, insecure=insecure, telemetry=telemetry)
        serving = _until_stopped(server, store.address(settings), lambda: server.reload(read_again))
        if sys.platform == "win32":
            asyncio.run(serving)
        else:
            import uvloop

            _allow_more_open_files()
            _give_large_blocks_back()
            uvloop.run(serving)


async def _until_stopped(server: "Server", db: "DatabaseAddress", reload: Callable[[], None]) -> None:
    """Serves until SIGINT or SIGTERM, and reloads on SIGHUP. A second signal exits without draining."""
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    started: asyncio.Future[None] = loop.create_future()

    def stop(number: int) -> None:
        if stopping.is_set():
            # Nothing is lost: all that was acknowledged is on disk.
            logger.warning("stopping at once; runs resume at the next start")
            logging.shutdown()
            os._exit(128 + number)
        logger.info("draining; a second signal stops at once")
        stopping.set()

    for each in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # On Windows, Ctrl-C cancels this task, which drains too.
            loop.add_signal_handler(each, stop, each)
    if sys.platform != "win32":
        loop.add_signal_handler(signal.SIGHUP, started.add_done_callback, lambda _: reload())
    async with server:
        started.set_result(None)
        gc.freeze()  # What start-up made lives for good.
        # Beside a busy thread the event loop waits this long after each system call, and the default is 5 ms.
        sys.setswitchinterval(0.0005)
        logger.info("serving %s at %s", db, server.address, extra=log_fields("serving"))
        show(f"Turnwire is listening on {server.address}")
        if server.http_address:
            show(f"HTTP is on {server.http_address}")
        await stopping.wait()
    logger.info("stopped")


def _allow_more_open_files() -> None:
    """Raises the limit on open files: each live run holds a connection, and 256 or 1,024 is usual."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _give_large_blocks_back() -> None:
    """Left to itself, glibc keeps freed blocks of up to 32 MiB, so each passing copy of a large request would stay."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)
