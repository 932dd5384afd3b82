import random

import pytest

from turnwire import v1 as pb
from turnwire_server.context.compaction import CompactionSettings, Pointers, compact, threshold
from turnwire_server.context.tokens import IMAGE_TOKENS, clip, estimate, estimate_text
from turnwire_server.session.compacted import apply

WINDOW = 16_000
LIMIT = 12_000


class History(list):
    sequence = 0

    def add(self, role, *blocks, label=""):
        self.sequence += 1
        content = [pb.Block(text=block) if isinstance(block, str) else block for block in blocks]
        self.append(pb.Message(role=role, content=content, label=label, sequence=self.sequence))
        return self

    def step(self, *outputs, said="Looking.", tool="read"):
        ids = [f"call-{self.sequence}-{n}" for n in range(len(outputs))]
        self.add(pb.ROLE_ASSISTANT, said, *(pb.Block(tool_call=pb.ToolCall(call_id=i, tool_name=tool)) for i in ids))
        results = [
            pb.ToolResult(call_id=i, tool_name=tool, status=pb.TOOL_STATUS_OK, content=[pb.Block(text=output)])
            for i, output in zip(ids, outputs, strict=True)
        ]
        return self.add(pb.ROLE_TOOL, *(pb.Block(tool_result=result) for result in results))


def asked(text="Audit the ledger."):
    return History().add(pb.ROLE_USER, text)


def chatty(steps=40):
    history = asked()
    for n in range(steps):
        history.step(f"row {n}", said=f"Thought {n}. " + "word " * 260)
    return history


class Summariser:
    def __init__(self, answer="Goal: audit."):
        self.answer, self.requests = answer, []

    async def __call__(self, system, text):
        self.requests.append(system + text)
        return self.answer


async def shorten(history, summarise=None, **overrides):
    arguments = {"todos": [], "tokens": estimate(history) + 500, "force": False, "summariser_window": WINDOW}
    arguments["pointers"] = Pointers()
    return await compact(
        history,
        overhead=500,
        note_tokens=0,
        window=WINDOW,
        settings=CompactionSettings(),
        summarise=summarise or Summariser(),
        **arguments | overrides,
    )


def assert_paired(history):
    waiting = []
    for message in history:
        assert [b.tool_result.call_id for b in message.content if b.HasField("tool_result")] == waiting
        waiting = [b.tool_call.call_id for b in message.content if b.HasField("tool_call")]
    assert not waiting


def test_estimates():
    assert [estimate_text(text) for text in ("", "abcd" * 5, "안녕하세요", "漢字 and", "éééé")] == [0, 5, 5, 3, 1]
    assert estimate(History().add(pb.ROLE_APP, "x" * 999)) == 0
    assert 0 <= estimate(History().add(pb.ROLE_USER, pb.Block(image=pb.Image(data=b"x")))) - IMAGE_TOKENS < 10


@pytest.mark.parametrize("text", ["a" * 400, "한" * 400, "한a글bcd " * 90])
def test_clip_fits_and_wastes_little(text):
    for tokens in range(1, 100):
        assert tokens - 2 <= estimate_text(clip(text, tokens)) <= tokens


def test_a_large_window_compacts_earlier():
    assert [threshold(window, CompactionSettings()) for window in (200_000, 512_000)] == [150_000, 256_000]


def test_a_cut_at_any_position_keeps_pairs_and_leaves_the_input_alone():
    history = asked().step("a" * 900, "b").add(pb.ROLE_NOTE, "facts", label="context").step("c" * 900)
    history.add(pb.ROLE_APP, "mine").step("d", "e", "f").add(pb.ROLE_ASSISTANT, "Done.")
    before = [message.SerializeToString() for message in history]
    for position in range(2, history.sequence + 2):
        event = pb.Compacted(
            summary="S", first_kept_sequence=position, pinned_sequence=1, collapsed_call_ids=["call-1-0", "call-4-0"]
        )
        after = apply(history, event)
        assert_paired(after)
        assert [message.label for message in after if message.label] == ["summary"]
        assert after[1] == history[0]
        assert apply(after, event) == after
    assert [message.SerializeToString() for message in history] == before


async def test_nothing_happens_below_the_threshold_or_with_nothing_to_gain():
    assert await shorten(chatty(20)) is None
    summarise = Summariser()
    assert await shorten(asked().add(pb.ROLE_ASSISTANT, "Hello."), summarise, force=True) is None
    assert await shorten(asked("x" * 90_000), summarise, force=True) is None
    assert not summarise.requests


async def test_old_results_collapse_without_a_model():
    history, summarise = asked().step("- 1 (pending): " + "x" * 400, tool="todo"), Summariser()
    for n in range(13):
        history.step(f"page {n} " + "text " * 800)
    event = await shorten(history, summarise)
    after = apply(history, event)
    assert not summarise.requests and not event.summary
    assert event.tokens_after == estimate(after) + 500 <= LIMIT // 2
    assert after[2] == history[2] and after[-7:] == history[-7:]
    assert after[4].content[0].tool_result.content[0].text.startswith("page 0 text")


async def test_a_repeated_result_keeps_only_its_newest_copy():
    history = asked().step("x" * 48_000).step("same " * 200).step("same " * 200)
    assert (await shorten(history)).collapsed_call_ids == ["call-1-0", "call-3-0"]


async def test_a_summary_keeps_the_request_the_tail_and_unfinished_todos():
    history = chatty()
    todos = [pb.Todo(id="1", text="Open it", status="completed"), pb.Todo(id="2", text="합계 확인", status="pending")]
    event = await shorten(history, todos=todos)
    after = apply(history, event)
    assert "Goal: audit." in event.summary and "합계 확인" in event.summary and "Open it" not in event.summary
    assert after[1] == history[0] and after[2:] == history[-len(after) + 2 :]
    assert LIMIT // 7 < estimate(after[2:]) <= LIMIT // 5


async def test_the_next_summary_updates_the_last_without_its_stale_todos():
    history = chatty()
    history[:] = apply(history, await shorten(history, todos=[pb.Todo(id="1", text="STALE", status="pending")]))
    for _ in range(35):
        history.step("ok", said="word " * 260)
    summarise = Summariser("Goal: audit, updated.")
    after = apply(history, await shorten(history, summarise))
    assert "Earlier summary:\nGoal: audit." in summarise.requests[0] and "STALE" not in summarise.requests[0]
    assert [message.label for message in after].count("summary") == 1


@pytest.mark.parametrize("answer", [None, " ", "끝없는 " * 50_000], ids=["fails", "blank", "endless"])
async def test_a_bad_summariser_still_gives_a_small_summary(answer):
    history, summarise = chatty().add(pb.ROLE_USER, "Go on."), Summariser(answer)
    event = await shorten(history, summarise, summariser_window=2000)
    assert estimate_text(summarise.requests[0]) <= 1250 and "Audit the ledger." in summarise.requests[0]
    assert event.tokens_after <= LIMIT // 2
    assert "끝없는" in event.summary or "User: Audit the ledger." in event.summary


async def test_reported_usage_scales_the_estimate():
    history = chatty(20)
    event = await shorten(history, tokens=(estimate(history) + 500) * 2)
    assert event.tokens_after == (estimate(apply(history, event)) + 500) * 2 <= LIMIT // 2


async def test_unread_results_stay_whole_unless_they_cannot_fit():
    history = chatty(20).step("x" * 30_000)
    assert apply(history, await shorten(history))[-1] == history[-1]
    history = asked().step("small " * 100, "x" * 90_000)
    assert (await shorten(history)).collapsed_call_ids == ["call-1-1"]


async def test_force_bites_harder_each_time():
    history, sizes = chatty(20).step("x" * 9000), []
    for _ in range(3):
        sizes.append(estimate(history))
        history[:] = apply(history, await shorten(history, force=True) or pb.Compacted())
    assert sizes[1] < sizes[0] / 2 and sizes[2] < sizes[1] / 2 and estimate(history) < 600


async def test_a_huge_request_does_not_cause_a_compaction_at_every_step():
    history, compactions = asked("x" * 47_000), 0
    for n in range(60):
        history.step(f"{n} " + "y" * 400)
        if event := await shorten(history):
            history[:], compactions = apply(history, event), compactions + 1
        assert estimate(history) + 500 < WINDOW
    assert 1 <= compactions <= 8


@pytest.mark.parametrize("seed", range(8))
async def test_random_sessions_stay_valid_and_inside_the_window(seed):
    rng, history = random.Random(seed), asked()
    newest, compactions = history[0], 0

    def text():
        return rng.choice(["word ", "한국어 "]) * int(rng.paretovariate(1) * 20) + str(rng.random())

    for _ in range(150):
        history.step(*(text() for _ in range(rng.randint(1, 4))), said=text())
        if rng.random() < 0.2:
            history.add(rng.choice([pb.ROLE_NOTE, pb.ROLE_APP]), "aside", label=rng.choice(["context", "other"]))
        if rng.random() < 0.1:
            newest = history.add(pb.ROLE_USER, text()[:2000])[-1]
        if event := await shorten(history, Summariser(rng.choice([None, text()])), force=rng.random() < 0.02):
            history[:], compactions = apply(history, event), compactions + 1
            assert event.tokens_after < event.tokens_before and event.ByteSize() < 20_000
            assert_paired(history)
            assert newest in history
        assert estimate(history) + 500 < WINDOW
    assert compactions


async def test_the_summary_says_how_it_is_to_be_read():
    compacted = await shorten(chatty())
    preamble = compacted.summary.partition("Goal: audit.")[0]
    assert all(words in preamble for words in ("for reference", "newest user message", "tools"))


async def test_the_summariser_is_told_its_task_after_the_conversation():
    summarise = Summariser()
    await shorten(chatty(), summarise, summariser_window=2000)
    [request] = summarise.requests
    assert request.rpartition("\n")[2].startswith("The conversation ends here. Write its summary")
    assert estimate_text(request) <= 2000 * 3 // 5
