"""Keeps garbage collections out of work that has a short limit on its CPU time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_put_off() -> Iterator[None]:
    """A collection looks at the whole process, and is charged to whichever thread happens to allocate.

    Timing it through `gc.callbacks` instead would swallow a Ctrl-C in a program that embeds the server.
    """
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
