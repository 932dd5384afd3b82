"""Checks a session's replayed events against what Turnwire promises. It shares no code with the server's fold."""

from collections import Counter, defaultdict
from decimal import Decimal

from tests.support.events import kind, of, replay, results
from turnwire import v1 as pb

TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")
NEVER_RAN = (pb.TOOL_STATUS_BLOCKED, pb.TOOL_STATUS_SKIPPED)


async def check_session(client, session_id, **options):
    """Replay a session whose runs have all ended, check it, and return its events."""
    events = await replay(client, session_id)
    check(events, **options)
    return events


def check(events, *, idempotent=(), received=None):
    """`events` are all of a session's durable events, and its runs have all ended.

    `idempotent` names the tools that may be dispatched again. `received` is a (call_id, arguments_json) for each time
    that a tool really ran; without it, only the log's own account of dispatches is checked.
    """
    assert [event.sequence for event in events] == list(range(1, len(events) + 1)), "the sequences have a gap"
    runs = defaultdict(list)
    for event in events:
        if kind(event) != "tool_returned":  # A late result may follow its run's end.
            runs[event.run_id].append(event)
    runs.pop("", None)
    for run_id, own in runs.items():
        assert len(of(own, "run_ended")) == 1, f"{run_id} must end exactly once"
        assert kind(own[-1]) == "run_ended", f"{run_id} has events after its end"
        _check_pairs(own, "step_started", "step_ended", "number")
        _check_pairs(own, "model_call_started", "model_call_ended", "model_call")
        _check_pairs(own, "approval_requested", "approval_decided", "approval_id")
        _check_calls(own, idempotent)
        _check_receipt(own)
    _check_inputs(events)
    if received is not None:
        _check_received(events, received, idempotent)


def _check_pairs(events, opening, closing, key):
    seen = defaultdict(list)
    for event in events:
        if (name := kind(event)) in (opening, closing):
            seen[getattr(getattr(event, name), key)].append(name)
    for which, names in seen.items():
        assert names == [opening, closing], f"{key} {which} has {names}"


def _check_calls(events, idempotent):
    stories = defaultdict(list)
    for event in events:
        body = getattr(event, name := kind(event))
        if name in ("tool_started", "tool_dispatched"):
            stories[body.call_id].append(event)
        elif name == "tool_ended":
            stories[body.result.call_id].append(event)
    if any(info.kind == pb.RUN_KIND_AGENT for info in of(events, "run_started")):
        blocks = [block for message in of(events, "message_added") for block in message.content]
        asked = [block.tool_call.call_id for block in blocks if block.HasField("tool_call")]
        assert sorted(asked) == sorted(stories), "the calls taken up are not the calls that the replies made"
    decided = {each.approval_decided.approval_id: each for each in events if kind(each) == "approval_decided"}
    for call_id, story in stories.items():
        names, dispatches = [kind(event) for event in story], story[1:-1]
        assert names == ["tool_started", *["tool_dispatched"] * len(dispatches), "tool_ended"], f"{call_id}: {names}"
        started, status = story[0].tool_started, story[-1].tool_ended.result.status
        asked = sum(
            each.question.call_id == call_id for each in of(events, "call_waiting") if not each.question.in_flight
        )
        assert len(dispatches) <= 1 + asked or started.tool_name in idempotent, (
            f"{started.tool_name} was dispatched again"
        )
        assert dispatches or status not in (pb.TOOL_STATUS_OK, pb.TOOL_STATUS_UNKNOWN), f"{call_id} ran undispatched"
        for approval in of(events, "approval_requested"):
            if approval.call_id == call_id and (sent := _sendings_that_need(approval, events)):
                decision = decided[approval.approval_id]
                assert decision.approval_decided.verdict == pb.VERDICT_APPROVED, f"{call_id} ran unapproved"
                assert decision.sequence < sent[0].sequence, f"{call_id} ran before its approval"
                assert (approval.tool_name, approval.arguments_json) == (started.tool_name, started.arguments_json)


def _sendings_that_need(approval, events):
    """All of its call's, but one that came back unstarted before it was asked for: a rival may claim it meanwhile."""
    sent, was_asked = [], False
    for event in events:
        body = getattr(event, name := kind(event))
        if name == "approval_requested":
            was_asked |= body.approval_id == approval.approval_id
        elif name in ("tool_dispatched", "tool_rerouted") and body.call_id == approval.call_id:
            sent.append(event)
        elif name == "tool_handed_back" and body.call_id == approval.call_id and not (body.started or was_asked):
            sent.pop()
    return sent


def _check_received(events, received, idempotent):
    started = {each.call_id: each for each in of(events, "tool_started")}
    approved = {each.approval_id: each.call_id for each in of(events, "approval_requested")}
    edits = {approved[each.approval_id]: each.arguments_json for each in of(events, "approval_decided")}
    dispatched = Counter(each.call_id for each in of(events, "tool_dispatched"))
    ran = Counter(call_id for call_id, _ in received)
    for call_id, arguments_json in received:
        assert dispatched[call_id], f"{call_id} ran with no dispatch in the log"
        logged = edits.get(call_id) or started[call_id].arguments_json
        assert arguments_json == logged, f"{call_id} got other bytes than were logged"
        assert ran[call_id] == 1 or started[call_id].tool_name in idempotent, f"{call_id} ran more than once"
    for result in results(events):
        assert not (ran[result.call_id] and result.status in NEVER_RAN), f"{result.call_id} ran, and is said not to"


def _check_inputs(events):
    waiting, run_kinds = set(), {}
    for index, event in enumerate(events):
        body = getattr(event, name := kind(event))
        if name == "run_started":
            run_kinds[event.run_id] = body.kind
        elif name == "input_queued":
            assert body.input_id not in waiting, f"{body.input_id} was queued twice"
            waiting.add(body.input_id)
        elif name in ("input_applied", "input_discarded"):
            assert body.input_id in waiting, f"{body.input_id} was settled twice, or never queued"
            waiting.remove(body.input_id)
            if name == "input_applied":
                [queued] = [each for each in of(events, "input_queued") if each.input_id == body.input_id]
                assert events[index + 1].message_added.role == pb.ROLE_USER, f"{body.input_id} added no message"
                assert _texts(events[index + 1].message_added) == _texts(queued)
        elif name == "run_ended" and run_kinds.get(event.run_id) == pb.RUN_KIND_AGENT:
            assert not waiting or body.receipt.stop_reason == pb.STOP_REASON_PAUSED, f"input was lost: {waiting}"


def _texts(message):
    return [block.text for block in message.content]


def _check_receipt(events):
    receipt = events[-1].run_ended.receipt
    assert receipt.stop_reason
    assert receipt.steps == len(of(events, "step_started"))
    assert receipt.attempts == len(of(events, "attempt_started"))
    expected, usd, unpriced = Counter(), defaultdict(Decimal), set()
    models = {each.model_call: each.model for each in of(events, "model_call_started")}
    used = set(models.values())
    for ended in of(events, "model_call_ended"):
        expected.update({"model_calls": 1, ("stop", _ending(pb.ModelStop.Name(ended.stop))): 1})
        expected.update({name: getattr(ended.usage, name) for name in TOKENS})
        if not ended.HasField("usage"):
            expected["unreported_calls"] += 1
        elif ended.HasField("cost_usd"):
            usd[models[ended.model_call]] += Decimal(ended.cost_usd)
        else:
            unpriced.add(models[ended.model_call])
    for ended in of(events, "tool_ended"):
        counts = ["total", _ending(pb.ToolStatus.Name(ended.result.status)), *["invalid"] * ended.invalid]
        counts += ["unreachable"] * ended.unreachable
        expected.update((scope, count) for scope in ("tools", f"tool {ended.result.tool_name}") for count in counts)
        child = ended.child_run.receipt
        expected.update(_counts(child))
        used.update(child.coverage.models_used)
        unpriced.update(child.cost.unpriced_models)
        for model, amount in child.cost.usd_by_model.items():
            usd[model] += Decimal(amount)
    assert _counts(receipt) == +expected, f"the receipt has {_counts(receipt)}, and the events {+expected}"
    assert {model: Decimal(amount) for model, amount in receipt.cost.usd_by_model.items()} == usd
    assert receipt.cost.HasField("usd") == bool(usd or not receipt.model_calls), "an unknown cost must not read as 0"
    assert Decimal(receipt.cost.usd or 0) == sum(usd.values())
    assert receipt.cost.unpriced_models == sorted(unpriced)
    assert receipt.coverage.models_used == sorted(used)
    assert sorted([*receipt.coverage.tools_invoked, *receipt.coverage.tools_unused]) == receipt.coverage.tools_available


def _counts(receipt):
    counts = Counter({field.name: value for field, value in receipt.usage.ListFields()})
    counts["model_calls"] = receipt.model_calls
    counts.update({("stop", stop): count for stop, count in receipt.model_calls_by_stop.items()})
    scopes = {"tools": receipt.tools} | {f"tool {name}": stats for name, stats in receipt.tools_by_name.items()}
    for scope, stats in scopes.items():
        counts.update({(scope, field.name): n for field, n in stats.ListFields() if field.name != "latency_ms"})
    return +counts


def _ending(enum_name):
    return enum_name.split("_", 2)[2].lower()
