"""`turnwire host`: serves a module's tools as a named toolset until a signal, and then drains."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from turnwire import HostedToolset
from turnwire.client import DEFAULT_ADDRESS
from turnwire_server.cli.connecting import RemoteTarget, remote
from turnwire_server.cli.following import on_stop_signals
from turnwire_server.cli.importing import import_object, import_tools
from turnwire_server.cli.terminal import Exit, complain, note, show
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.wording import count

Reference = Annotated[str | None, Parameter(metavar="MODULE:NAME")]
LOCAL_SERVER = RemoteTarget()


def host(
    tools: str,
    /,
    *,
    name: str | None = None,
    before_tool: Reference = None,
    after_tool: Reference = None,
    deps: Reference = None,
    drain_timeout: Annotated[float, Parameter(metavar="SECONDS", validator=Number(gte=0))] = 20,
    target: RemoteTarget = LOCAL_SERVER,
) -> Exit:
    """Serve Python tools to a running server, as a named toolset.

    Parameters
    ----------
    tools
        MODULE:NAME of a tool or a list of tools. The module may be in the current folder.
    name
        What agents call the toolset. The default is NAME.
    before_tool
        A hook that is asked before each call.
    after_tool
        A hook that is shown each result.
    deps
        An object that the tools and hooks get as `context.deps`.
    drain_timeout
        How long running calls get to finish after SIGTERM or Ctrl-C.
    """
    # Before there is an event loop, since a module may run one of its own as it is imported.
    functions = import_tools(tools)
    before = _import_hook(before_tool, "--before-tool")
    after = _import_hook(after_tool, "--after-tool")
    shared = import_object(deps, "--deps") if deps else None
    address = target.server or DEFAULT_ADDRESS
    logging.basicConfig()
    logging.getLogger("turnwire").setLevel(logging.INFO)  # For the tracebacks of tools.

    async def serve() -> bool:
        client = remote(address, target)
        toolset_name = name or tools.partition(":")[2]
        try:
            toolset = client.host(toolset_name, functions, before_tool=before, after_tool=after, deps=shared)
            ready = f"Hosting the toolset {toolset.name!r}, with {count(len(functions), 'tool')}, for {address}"
            return await _serve_and_drain(toolset, ready, drain_timeout)
        finally:
            await client.close(grace=0)

    if not asyncio.run(serve()):
        complain("some calls had not finished, and were given up")
        sys.stdout.flush()
        os._exit(Exit.FAILED)  # Python would wait for the threads of those calls.
    return Exit.OK


def _import_hook(reference: str | None, flag: str) -> Callable[..., object] | None:
    if reference is None:
        return None
    hook: object = import_object(reference, flag)
    if not callable(hook):
        raise ConfigError(f"{flag} {reference}: expected a function, not a {type(hook).__name__}")
    return hook


async def _serve_and_drain(toolset: HostedToolset, ready: str, seconds: float) -> bool:
    """Serves until a signal, and returns whether the running calls then finished. A second signal stops waiting."""
    await toolset.start()
    serving = asyncio.create_task(toolset.serve())
    with on_stop_signals(serving.cancel):
        show(ready)
        await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()
        draining = asyncio.create_task(toolset.drain(seconds))
        with on_stop_signals(draining.cancel):
            note("Draining. A second signal stops at once.")
            await asyncio.wait([draining])
    return not draining.cancelled() and draining.result()
