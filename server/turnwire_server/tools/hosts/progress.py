"""Tells a run's watchers how a call is getting on, and that it waits for a host, since it would seem to hang."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from turnwire import v1 as pb
from turnwire_server.live.feeds import EventBatch, Feeds

MAX_PROGRESS_LENGTH = 4096
QUIET_SECONDS = 1
"""Longer than it takes to find a host on another replica."""


def publish_progress(feeds: Feeds, call: pb.Call, text: str) -> None:
    event = pb.Event(run_id=call.run_id, tool_progress=pb.ToolProgress(call_id=call.call_id, text=text))
    feeds.publish(call.session_id, EventBatch(0, [event], event.ByteSize()))


@contextmanager
def announcing_wait(progress: Callable[[str], None], toolset: str, seconds: float) -> Iterator[None]:
    """Reports progress if the block, which looks for a host for up to `seconds`, does not end soon."""
    text = f"waiting up to {seconds:g} s for a host of the toolset {toolset!r}"
    timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, progress, text)
    try:
        yield
    finally:
        timer.cancel()
