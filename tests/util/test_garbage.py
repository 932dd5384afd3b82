import gc
import time

from turnwire_server.policy.requirements import MAX_SECONDS, Requirement


class SlowToCollect:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        until = time.thread_time() + 1.5 * MAX_SECONDS
        while time.thread_time() < until:
            pass


def test_a_long_garbage_collection_is_not_held_against_a_rule():
    def user_said(text):
        if text == "a":
            SlowToCollect()
        return bool([[] for _ in range(2 * gc.get_threshold()[0])])

    requirement = Requirement("user_said('a') && user_said('b')")
    gc.collect(0)
    assert requirement.evaluate({}, {"user_said": user_said}) is True
    assert gc.isenabled()
    gc.collect(0)
