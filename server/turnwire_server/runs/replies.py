"""Writes a model's reply into the log, and deals with one that leaks or breaks the format of calls."""

from turnwire import v1 as pb
from turnwire_server.models.interface import Reply
from turnwire_server.models.replies import harmony
from turnwire_server.runs import stop_rules
from turnwire_server.runs.model_calls import Answered
from turnwire_server.session.changes.calls import end_step
from turnwire_server.session.changes.runs import Ending, end_run, failed
from turnwire_server.session.content import PAUSED_LABEL, calls_of, text_of
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.tools.registry import Registry
from turnwire_server.util.ids import new_id

MAX_CALLS = 256
RESUME = "Your reply was cut off. Go on from exactly where it stops, without repeating it."


def find_leak(run: Run, answered: Answered, registry: Registry) -> harmony.Leak | None:
    if not answered.model.checks_leaks:
        return None
    names = (call.tool_name for call in calls_of(answered.reply.content))
    truncatable = {name: tool.definition.truncatable_arguments for name in names if (tool := registry.get(name))}
    return harmony.inspect(answered.reply.content, truncatable, *_leaks_in_a_row(run))


def _leaks_in_a_row(run: Run) -> tuple[int, int]:
    """How many replies were truncated, and how many asked for again, since the last clean one."""
    return run.reminders.get("leak_truncate", 0), run.reminders.get("leak_retry", 0)


def as_message(answered: Answered, leak: harmony.Leak | None) -> pb.Message:
    content = leak.kept if leak else answered.reply.content
    message = pb.Message(role=pb.ROLE_ASSISTANT, model=answered.model.name)
    if leak is None and answered.reply.stop == pb.MODEL_STOP_PAUSED:
        message.label = PAUSED_LABEL
    # Providers reject a turn that is blank or holds only reasoning.
    if message.label or calls_of(content) or text_of(content).strip():
        message.content.extend(block for block in content if block.text or not block.HasField("text"))
    if leak and message.content and message.content[-1].text and not calls_of(content):
        # The cut is at the end of a line, and the rest of the answer will be joined to it.
        message.content[-1].text += "\n"
    announced = map(answered.previews.call_id, answered.reply.call_blocks)
    for call in calls_of(message.content):
        call.call_id = next(announced, "") or new_id("call")
    return message


def record(registry: Registry, reply: Reply, message: pb.Message, leak: harmony.Leak | None, tx: Transaction) -> None:
    if ending := _take_in(tx, reply, message, leak):
        for call in tx.run.open_calls():
            tx.add(pb.Event(tool_started=registry.describe(call.request)))
        end_run(tx, ending)


def _take_in(tx: Transaction, reply: Reply, message: pb.Message, leak: harmony.Leak | None) -> Ending | None:
    run = tx.run
    if leak is not None:
        label = f"leak_{leak.audit.action}"
        tx.add(pb.Event(leak_detected=leak.audit), Record(reminders={label: run.reminders.get(label, 0) + 1}))
        if leak.audit.action == "retry":
            return None
        if leak.audit.action == "escalate":
            return failed(pb.STOP_REASON_MODEL_ERROR, "the model kept leaking its internal format")
    if len(calls_of(message.content)) > MAX_CALLS:
        return failed(pb.STOP_REASON_MODEL_ERROR, f"one reply made over {MAX_CALLS} calls")
    if message.content:
        ends_leaks = leak is None and _leaks_in_a_row(run) != (0, 0)
        reset = Record(reminders={"leak_truncate": 0, "leak_retry": 0}) if ends_leaks else None
        tx.add(pb.Event(message_added=message), reset)
    # A leak often runs on to the output limit, and that end of the reply is gone.
    stop = pb.MODEL_STOP_END if leak and reply.stop == pb.MODEL_STOP_LENGTH else reply.stop
    if ending := stop_rules.cut_off(run, stop) or (None if tx.state.steered() else stop_rules.repeated_call(run)):
        return ending
    if not run.calls:
        end_step(tx)
        if leak is not None:
            tx.add_note("resume", RESUME)
        elif reply.reminder and run.reminders.get("format", 0) >= stop_rules.MAX_REMINDERS:
            return failed(pb.STOP_REASON_MODEL_ERROR, "the model kept breaking the format of its calls")
        elif reply.reminder:
            tx.add_note("format", reply.reminder)
    return None
