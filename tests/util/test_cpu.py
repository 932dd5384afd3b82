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
    def user_said(_):
        SlowToCollect()
        gc.collect(0)
        return True

    assert Requirement("user_said('a') && user_said('b')").evaluate({}, {"user_said": user_said}) is True
