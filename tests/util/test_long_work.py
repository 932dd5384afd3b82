import asyncio
import threading
import time

from turnwire_server.util import long_work


async def test_the_loop_goes_on_during_work_on_a_thread():
    loop_went_on = threading.Event()
    asyncio.get_running_loop().call_soon(loop_went_on.set)
    assert await long_work.run(lambda: loop_went_on.wait(60), on_thread=True)


async def test_others_have_a_turn_after_long_work_and_not_after_short(monkeypatch):
    for threshold, expected in ((60, ["first", "second"]), (-1, ["first", "another run", "second"])):
        monkeypatch.setattr(long_work, "LONG_CPU_SECONDS", threshold)
        order = []
        asyncio.get_running_loop().call_soon(order.append, "another run")
        for name in ("first", "second"):
            await long_work.run(lambda order=order, name=name: order.append(name))
        assert order == expected


async def test_work_that_only_waited_for_the_machine_is_not_long(monkeypatch):
    monkeypatch.setattr(asyncio, "sleep", None)
    assert await long_work.run(lambda: time.sleep(2 * long_work.LONG_CPU_SECONDS) or "done") == "done"
