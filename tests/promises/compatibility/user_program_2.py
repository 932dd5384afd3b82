"""A user's program, written against the SDK of format 2. Never change it to suit a newer one.

It does all that user_program.py does, and takes the same arguments. It adds what came with format 2: waits for results,
edited approvals, asides, rewinds, settled outcomes, healing and hand-backs.
"""

import json
import queue
import re
import sys
from base64 import b64decode

import user_program as first
from google.protobuf.json_format import MessageToDict
from user_program import (
    assert_guarded,
    assert_kept,
    assert_unguarded,
    call,
    completed,
    notes_to_model,
    refusal,
    results,
    until,
)

from turnwire import Deferred, Image, OutcomeUnknown, SyncClient, Tier, ToolOutput, tool
from turnwire import v1 as pb

DOT = b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg==")
LOCATE = pb.ToolDefinition(name="locate", description="Ask the browser.", input_schema_json='{"type": "object"}')

paid = []


def pay(cents: int) -> str:
    """Pay. For an amount of 0 the bank does not answer."""
    if not cents:
        raise OutcomeUnknown("the bank did not answer")
    paid.append(cents)
    return f"paid {cents}"


@tool(reconcile=lambda context: "found at the bank")
def charge(cents: int) -> str:
    """Pay, and look the payment up if the bank does not answer."""
    return pay(cents)


@tool(tier=Tier.ALWAYS_CONFIRM)
def repay(cents: int) -> str:
    """Pay, with an approval."""
    return pay(cents)


def order(cents: int) -> Deferred:
    """Pay. The bank confirms it later."""
    pay(cents)
    return Deferred(timeout=3600)


@tool(tier=Tier.ALWAYS_CONFIRM)
def reorder(cents: int) -> Deferred:
    """Pay, with an approval. The bank confirms it later."""
    return order(cents)


@tool(tier=Tier.READ_ONLY)
def poll() -> Deferred:
    """Wait for an answer that never comes."""
    return Deferred(timeout=1)


def delegated(prompt):
    return call("delegate", task=prompt)


def start_waiting(client, prompt):
    """Starts a run, and returns it once it has given up its worker."""
    run = client.run(prompt, agent="clerk")
    next(event for event in run if event.WhichOneof("kind") in ("run_waiting", "run_suspended"))
    return run


def approve(client, session_id, **options):
    [approval] = client.list_approvals(session_id)
    client.approve(approval.approval_id, **options)


def resolve(client, session_id, result):
    [pending] = client.list_calls(session_id)
    client.resolve_call(session_id, pending.call_id, result)
    return pending.call_id


def shown_to_model(client, session_id, **options):
    return json.loads(completed(client.ask("Repeat.", session_id=session_id, **options)).text)


def fill_unknown_outcomes(client):
    def unknown(prompt):
        return completed(client.ask(prompt, agent="clerk")).session_id

    sessions = {name: unknown(call("pay", cents=0)) for name in ("unsettled", "settled", "settled_untold")}
    sessions["sub_agent_unsettled"] = unknown(delegated(call("pay", cents=0)))
    sessions["reconciled"] = unknown(call("charge", cents=0))
    settled_call = resolve(client, sessions["settled"], "It went through.")
    completed(client.ask("Hello", session_id=sessions["settled"], agent="clerk"))
    resolve(client, sessions["settled_untold"], "It went through.")

    aborted = start_waiting(client, call("order", cents=1))
    aborted.abort()
    aborted.result()
    completed(client.ask(delegated(call("poll")), agent="clerk"))
    return sessions | {"settled_call": settled_call, "aborted_wait": aborted.session_id}


def fill_rewind(client):
    """A fork that took its original's key, and whose rewind cut off a payment."""
    completed(client.ask("Hello", agent="clerk", session_key="ticket/31"))
    original = completed(client.ask(call("pay", cents=2), agent="clerk", session_key="ticket/31"))
    question = [each for each in client.list_messages(original.session_id) if each.role == pb.ROLE_USER][-1]
    fork = client.fork_session(original.session_id, before_sequence=question.sequence, take_session_key=True)
    return {"rewound": fork.session_id}


def fill_healed(client):
    """A session in which one model gets no images, since it refused them."""
    healed = completed(client.ask(["Look", Image(DOT, "image/png")], model="blind:m"))
    assert healed.receipt.model_calls > 1
    return {"healed": healed.session_id}


def fill_hand_backs(client):
    """A call that its host never began, and an idempotent one that its host gave up. Another host runs both."""
    frames = queue.SimpleQueue()
    frames.put(pb.HostRequest(hello=pb.Hello(instance_id="leaving")))
    frames.put(pb.HostRequest(register=pb.Toolset(name="branch", tools=[tool(pay).definition, poll.definition])))
    stream = client.stubs.tool.Host(iter(frames.get, None))
    next(frame for frame in stream if frame.HasField("toolset_ack"))
    runs, answers = [], []
    for prompt, answer in ((call("pay", cents=3), {"not_started": True}), (call("poll"), {"abandoned": True})):
        runs.append(client.run(prompt, toolsets=["branch"]))
        [sent] = next(frame.calls for frame in stream if frame.calls)
        answers.append(pb.CallResult(token=sent.token, cancelled=True, **answer))
    frames.put(pb.HostRequest(unregister="branch"))
    frames.put(pb.HostRequest(results=answers))
    for run in runs:
        until(run, "tool_handed_back")
    frames.put(None)
    with SyncClient(sys.argv[2]) as successor, successor.host("branch", [pay, poll]):
        for run in runs:
            completed(run.result())


def fill_waits(client):
    """Runs that wait at the upgrade, by name. Each has a session of its own."""
    runs = {
        "deferred": start_waiting(client, call("order", cents=10)),
        "no_host": client.run(call("locate"), deferred_tools=[LOCATE]),
        "question": client.run(call("ask_user", question="Which?"), builtin_tools=["ask_user"]),
        "sub_agent": start_waiting(client, delegated(call("order", cents=11))),
        "agent_step": client.start_workflow("errand", {"task": call("order", cents=12)}),
        "invocation": client.invoke("order", {"cents": 13}, toolsets=["bank"], return_on_wait=True),
        "edited": start_waiting(client, call("reorder", cents=900)),
        "mixed": start_waiting(client, "\n".join([call("order", cents=15), call("repay", cents=16)])),
        "to_edit": start_waiting(client, call("repay", cents=901)),
        "sub_agent_to_edit": start_waiting(client, delegated(call("repay", cents=902))),
        "to_abort": start_waiting(client, delegated(call("order", cents=19))),
        "to_steer": start_waiting(client, call("order", cents=20)),
        "asked_aside": start_waiting(client, call("order", cents=21)),
        "supplied": start_waiting(client, call("order", cents=22)),
        "sub_agent_supplied": start_waiting(client, delegated(call("order", cents=23))),
        "approved": start_waiting(client, call("repay", cents=903)),
        "sub_agent_approved": start_waiting(client, delegated(call("repay", cents=904))),
    }
    for name in ("no_host", "question", "agent_step"):
        until(runs[name], "run_waiting")
    approve(client, runs["edited"].session_id, arguments={"cents": 14})
    until(runs["edited"], "run_waiting")
    completed(client.ask("Any news?", session_id=runs["asked_aside"].session_id, on_busy="aside"))
    return runs


def fill_untaken(client, runs):
    """Takes the server's last slot, and then gives results and decisions that no worker is free to take."""
    early = first.start_until(first.cable_started, client, call("cable"))
    client.resolve_call(early.session_id, until(early, "tool_dispatched").tool_dispatched.call_id, "Confirmed early.")
    for name in ("supplied", "sub_agent_supplied"):
        resolve(client, runs[name].session_id, "Confirmed before.")
    approve(client, runs["approved"].session_id, arguments={"cents": 24})
    approve(client, runs["sub_agent_approved"].session_id, arguments={"cents": 25})
    aside = client.run("Still there?", session_id=runs["asked_aside"].session_id, on_busy="aside", model="slow:m")
    until(aside, "model_call_started")
    return {"early": early, "aside": aside}


def fill(client):
    fill_hand_backs(client)
    notes = fill_unknown_outcomes(client) | fill_rewind(client) | fill_healed(client)
    ended = [run for run in client.list_runs() if run.kind == pb.RUN_KIND_AGENT]
    runs = fill_waits(client)
    notes |= first.fill_runs(client)
    runs |= fill_untaken(client, runs)
    assert sorted(paid) == [1, 2, 3, 10, 11, 12, 13, 14, 15, 19, 20, 21, 22, 23], paid
    notes |= {
        "run_ids": {name: run.run_id for name, run in runs.items()},
        "session_ids": {name: run.session_id for name, run in runs.items()},
        "calls": [MessageToDict(each) for each in client.list_calls()],
        "last_requests": [
            (run.run_id, run.receipt.steps, MessageToDict(client.get_model_request(run.run_id, run.receipt.steps)))
            for run in ended
        ],
        "dear": [MessageToDict(row) for row in client.get_usage("model").rows if row.key == "scripted:dear"],
    }
    return notes | first.read_store(client, notes)


def check_untaken(client, notes):
    """What was supplied or decided before the upgrade is taken after it, with nothing more from anyone."""
    expected = {
        "supplied": "Confirmed before.",
        "sub_agent_supplied": "Confirmed before.",
        "approved": "paid 24",
        "sub_agent_approved": "paid 25",
        "early": "Confirmed early.",
    }
    for name, text in expected.items():
        assert_ended_with(client, notes["run_ids"][name], text)
        assert (
            until(client.attach(notes["run_ids"][name]), "tool_ended").time.ToNanoseconds() > notes["stopped_at"] * 1e9
        )
    assert completed(client.attach(notes["run_ids"]["aside"]).result()).text == "Done."
    assert sorted(paid) == [24, 25], paid


def assert_ended_with(client, run_id, *texts):
    """The run completes, and its calls, or those of its one sub-agent, succeeded with these results."""
    completed(client.attach(run_id).result())
    for child in [run for run in client.list_runs() if run.parent_run_id == run_id and not run.aside_of_session_id]:
        assert first.statuses(client, run_id) == ["OK"], results(client, run_id)
        run_id = child.run_id
    ended = results(client, run_id)
    assert len(ended) == len(texts), ended
    assert all(status == "OK" and text in found for (status, found), text in zip(ended, texts, strict=True)), ended


def check_stored(client, notes):
    first.check_stored(client, notes)
    lost = {notes["lost"]}  # Its call became unknown after the upgrade.
    assert_kept([each for each in client.list_calls() if each.session_id not in lost], notes["calls"])
    assert_kept([row for row in client.get_usage("model").rows if row.key == "scripted:dear"], notes["dear"])
    for run_id, step, request in notes["last_requests"]:
        assert_kept([client.get_model_request(run_id, step)], [request])


def finish_waits(client, notes):
    runs, sessions = notes["run_ids"], notes["session_ids"]
    completed(client.ask("And now?", session_id=sessions["asked_aside"], on_busy="aside"))
    for name in ("deferred", "no_host", "question", "sub_agent", "agent_step", "invocation", "edited", "asked_aside"):
        resolve(client, sessions[name], f"The answer to {name}.")
        assert_ended_with(client, runs[name], f"The answer to {name}.")
    assert '"cents":14' in "".join(shown_to_model(client, sessions["edited"])["texts"]).replace(" ", "")
    shown = "\n".join(shown_to_model(client, sessions["asked_aside"])["texts"])
    in_order = ["The answer to asked_aside", "Any news", "Still there", "And now"]
    assert re.findall("|".join(in_order), shown) == in_order, shown

    mixed = client.attach(runs["mixed"])
    resolve(client, sessions["mixed"], "Confirmed.")
    until(mixed, "tool_ended")
    approve(client, sessions["mixed"])
    assert_ended_with(client, runs["mixed"], "Confirmed.", "paid 16")
    for name, cents in (("to_edit", 17), ("sub_agent_to_edit", 18)):
        approve(client, sessions[name], arguments={"cents": cents})
        assert_ended_with(client, runs[name], f"paid {cents}")

    aborted, steered = client.attach(runs["to_abort"]), client.attach(runs["to_steer"])
    aborted.abort()
    assert aborted.result().receipt.stop_reason == pb.STOP_REASON_ABORTED
    steered.steer("Never mind.")
    completed(steered.result())
    assert first.statuses(client, steered.run_id) == ["UNKNOWN"]
    for session_id in (aborted.session_id, steered.session_id, notes["aborted_wait"]):
        assert_guarded(client, session_id, call("order", cents=905), return_on_wait=True)
    assert sorted(paid) == [16, 17, 18, 24, 25], paid


def check_unknown_outcomes(client, notes):
    paid.clear()
    for name in ("unsettled", "sub_agent_unsettled"):
        assert_guarded(client, notes[name], call("pay", cents=906))
        resolve(client, notes[name], ToolOutput("It bounced.", is_error=True))
    for name, truth in (("unsettled", "bounced"), ("sub_agent_unsettled", "bounced"), ("settled_untold", "through")):
        told = completed(client.ask("Hello", session_id=notes[name], agent="clerk"))
        [note] = notes_to_model(told.messages, "late_result")
        assert truth in note, note

    client.resolve_call(notes["settled"], notes["settled_call"], "It went through.")
    assert refusal(client.resolve_call, notes["settled"], notes["settled_call"], "No.").reason == "CALL_SETTLED"
    for cents, name in enumerate(("unsettled", "sub_agent_unsettled", "settled_untold", "settled"), 30):
        assert_unguarded(client, notes[name], call("pay", cents=cents))
        assert len(notes_to_model(client.list_messages(notes[name]), "late_result")) == 1
    assert_unguarded(client, notes["reconciled"], call("charge", cents=34))

    assert client.get_session(session_key="ticket/31").session_id == notes["rewound"]
    assert_guarded(client, notes["rewound"], call("pay", cents=907))
    repeated = completed(client.ask(call("pay", cents=2), session_id=notes["rewound"], agent="clerk"))
    assert first.statuses(client, repeated.run_id) == ["SKIPPED"]
    assert paid == [30, 31, 32, 33, 34], paid


def check_healed(client, notes):
    """The reduction still holds, for the one model that needed it."""
    assert shown_to_model(client, notes["healed"], model="blind:m")["images"] == 0
    assert shown_to_model(client, notes["healed"], model="scripted:m")["images"] == 1


def resume(client, notes):
    check_untaken(client, notes)
    check_stored(client, notes)
    finish_waits(client, notes)
    check_unknown_outcomes(client, notes)
    check_healed(client, notes)
    assert not first.new_context_notes(client, notes, first.SIGNALS), "the model was told what it already knew"
    first.go_on(client, notes)


if __name__ == "__main__":
    first.main(fill, resume, [pay, charge, repay, order, reorder, poll])
