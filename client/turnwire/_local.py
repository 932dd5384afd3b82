"""The server of a local client: the CLI's embedded server, on a thread of its own."""

import asyncio
import gc
import importlib
import logging
import os
import threading
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from types import ModuleType

import grpc

from turnwire import library_logs
from turnwire.errors import TurnwireError

_LOGGERS_OF_URLS = ("httpx", "httpx2")

_importing = threading.Lock()
_in_use_at_fork = False
_forked_in_use = False


class LocalServer:
    """It serves from when it is made. On its own thread, it keeps its leases while the program blocks."""

    def __init__(self, config: str | Path | None, db: str | Path | None, tenant: str | None) -> None:
        if _forked_in_use:
            problem = "this process was forked while a local client or an async `Client` existed, which breaks gRPC"
            message = f"{problem}; make clients after the fork, or use the start method `spawn`"
            raise TurnwireError(message, grpc.StatusCode.FAILED_PRECONDITION, "FORKED")
        with _importing:
            self._app = _import_server()
        self._started: Future[tuple[str, str]] = Future()
        self._stopping: Future[None] = Future()
        self._stopped: Future[None] = Future()
        try:
            name = library_logs.SERVER_THREAD
            threading.Thread(target=self._run, args=(config, db, tenant), name=name, daemon=True).start()
            self.address, self.token = self._started.result()
        except self._app.ConfigError as error:
            raise TurnwireError(str(error), grpc.StatusCode.INVALID_ARGUMENT, "INVALID_CONFIG") from None
        except BaseException:  # Ctrl-C, too.
            self._stopping.cancel()
            raise

    async def stop(self) -> None:
        """Hands its runs back to the database. That goes on if the caller is cancelled."""
        self._stopping.cancel()
        await asyncio.shield(asyncio.wrap_future(self._stopped))

    def _run(self, config: str | Path | None, db: str | Path | None, tenant: str | None) -> None:
        try:
            asyncio.run(self._serve(config, db, tenant))
        except BaseException as error:
            (self._stopped if self._started.done() else self._started).set_exception(error)
        else:
            self._stopped.set_result(None)

    async def _serve(self, config: str | Path | None, db: str | Path | None, tenant: str | None) -> None:
        async with self._app.local_server(config, db, tenant) as server:
            self._started.set_result((server.address, server.token))
            await asyncio.wait([asyncio.wrap_future(self._stopping)])


@cache
def _import_server() -> ModuleType:
    """By name, since the SDK also comes alone."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS_OF_URLS)}
    try:
        app = importlib.import_module("turnwire_server.app")
    except ModuleNotFoundError as error:
        if error.name != "turnwire_server":
            raise
        message = "a local client needs the server; install the package `turnwire` in place of `turnwire-client`"
        raise TurnwireError(message, grpc.StatusCode.FAILED_PRECONDITION, "SERVER_NOT_INSTALLED") from None
    library_logs.leave_the_program_alone()
    # The server quiets these, since its URLs may hold keys. The program's own requests are logged as they were.
    for logger, level in levels.items():
        logger.setLevel(level)
        library_logs.quiet(logger.name, logging.WARNING)
    return app


def _grpc_is_polling() -> bool:
    """One thread serves all of grpc.aio, for as long as any of its objects exists. A child would lack it, and hang."""
    return any(thread.name.endswith("(_poll_wrapper)") for thread in threading.enumerate())


def _before_fork() -> None:
    global _in_use_at_fork
    if _grpc_is_polling():
        gc.collect()  # A server that has stopped is held only by cycles.
    _in_use_at_fork = _grpc_is_polling()


def _in_child() -> None:
    global _forked_in_use
    _forked_in_use |= _in_use_at_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
