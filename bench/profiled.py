"""`turnwire`, under cProfile. At each SIGUSR1 it prints how many calls its main thread has made since the last."""

import cProfile
import runpy
import signal

profile = cProfile.Profile()


def report(*_: object) -> None:
    profile.disable()
    print(sum(entry.callcount for entry in profile.getstats()), flush=True)
    profile.clear()
    profile.enable()


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, report)
    runpy.run_module("turnwire_server", run_name="__main__")
