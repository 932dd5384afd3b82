"""The clock for limits on CPU time.

A garbage collection looks at the whole process, and is charged to whichever thread happens to allocate. On a large
server one can outlast a rule's whole limit, so this clock stands still during it.
"""

import gc
import threading
import time


class _Collections(threading.local):
    seconds = 0.0
    began = 0.0

    def note(self, phase: str, _: object) -> None:
        if phase == "start":
            self.began = time.thread_time()
        else:
            self.seconds += time.thread_time() - self.began


_collections = _Collections()
gc.callbacks.append(_collections.note)


def seconds() -> float:
    """This thread's CPU time, less that of collecting garbage."""
    while True:
        collecting = _collections.seconds
        now = time.thread_time()
        if collecting == _collections.seconds:
            return now - collecting
