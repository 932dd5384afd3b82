"""Tells a run's watchers that a call waits for a host, since the run would otherwise seem to hang."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from turnwire import v1 as pb
from turnwire_server.store.live.feeds import EventBatch, Feeds

QUIET_SECONDS = 1
"""Longer than it takes to find a host on another replica."""


@contextmanager
def announcing_wait(feeds: Feeds, call: pb.Call, toolset: str, seconds: float) -> Iterator[None]:
    """Publishes a preview if the block, which looks for a host for up to `seconds`, does not end soon."""

    def announce() -> None:
        text = f"waiting up to {seconds:g} s for a host of the toolset {toolset!r}"
        event = pb.Event(run_id=call.run_id, tool_progress=pb.ToolProgress(call_id=call.call_id, text=text))
        feeds.publish(call.session_id, EventBatch(0, [event], event.ByteSize()))

    timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, announce)
    try:
        yield
    finally:
        timer.cancel()
