"""How a plugin's functions are called: in which thread, and with which arguments."""

import asyncio
import threading

import pytest

from turnwire import v1 as pb
from turnwire.testing import Reply, Usage

MORE_THAN_A_THREAD_POOL = 33


@pytest.mark.parametrize("hook", ["before_model", "after_model", "convert_message"])
async def test_a_plain_function_that_hangs_holds_up_no_other_run(plugged, model, hook):
    hanging = threading.Semaphore(0)
    release = threading.Event()

    def hang_if_asked(run_or_message, *_):
        if "hang" in str(run_or_message):
            hanging.release()
            assert release.wait(30)

    client = await plugged(**{hook: hang_if_asked})
    model.script = lambda request: "Done."
    try:
        async with asyncio.timeout(25):
            note = pb.Message(role=pb.ROLE_APP, content=[pb.Block(text="hang")])
            marked = {"metadata": {"hang": ""}, "history": [note]}
            runs = [await client.run("Hello", **marked) for _ in range(MORE_THAN_A_THREAD_POOL)]
            for _ in runs:
                while not hanging.acquire(blocking=False):
                    await asyncio.sleep(0.01)
            assert (await client.ask("Hello")).receipt.stop_reason == pb.STOP_REASON_COMPLETED
    finally:
        release.set()
    assert [(await run.result()).text for run in runs] == ["Done."] * len(runs)


@pytest.mark.parametrize(
    ("make_hook", "expected"),
    [
        (lambda seen: lambda run, message, usage: seen(usage.input_tokens), 70),
        (lambda seen: lambda run, message, *, usage=None: seen(usage.input_tokens), 70),
        (lambda seen: lambda run, message, spent: seen(spent.input_tokens), 70),
        (lambda seen: lambda run, message, label="its own": seen(label), "its own"),
        (lambda seen: lambda *arguments, **keywords: seen(len(arguments) + len(keywords)), 2),
    ],
    ids=["third", "keyword", "other name", "other default", "any"],
)
async def test_after_model_gets_the_usage_only_if_it_declares_it(plugged, model, make_hook, expected):
    seen = []
    client = await plugged(after_model=make_hook(seen.append))
    model.script = [Reply("Done.", usage=Usage(70, 5))]
    await client.ask("Hello")
    assert seen == [expected]
