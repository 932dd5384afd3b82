"""Folds the events that change what the model is shown. Supplied history and forks log them outside any run."""

from turnwire import v1 as pb
from turnwire_server.session import asides, compacted, excerpts, numbering
from turnwire_server.session.calls import Call
from turnwire_server.session.content import PAUSED_LABEL, calls_of, seconds_of, text_of
from turnwire_server.session.documents import documents_in
from turnwire_server.session.fold import old_notes, results
from turnwire_server.session.fold.runs import inherit, wake
from turnwire_server.session.fold.steps import begin_workaround
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.state import Briefing, Run, SessionState, remember


def message_added(state: SessionState, record: Record) -> None:
    message = asides.as_note(excerpts.shown_message(record))
    if message.role in (pb.ROLE_ASSISTANT, pb.ROLE_NOTE):
        # Any part of a record keeps all of its append in memory, such as the results that a note relays.
        message, logged = pb.Message(), message
        message.CopyFrom(logged)
    run = state.run
    if record.HasField("excerpt"):
        results.was_shortened(state, run, message.late_result.call_id)
        state.has_shortened_result = True  # Whichever run logs it, it is in the next model's history.
    state.user_spoke_at = record.user_spoke_at or state.user_spoke_at
    if asides.is_from_user(message):
        state.user_spoke_at = record.user_spoke_at or seconds_of(record.event)
        if run is not None:
            run.was_given_input = True
    if record.event.message_added.role == pb.ROLE_USER:
        for block in documents_in(message.content):
            remember(state.attachments, block.document.name, message.sequence)
    if run is not None and run.calls:
        state.held_back.append(message)
        return
    if message.role == pb.ROLE_TOOL or message.HasField("late_result"):
        numbering.add_message(state, message)
    elif record.HasField("copied_results"):
        state.result_places = numbering.packed([numbering.Place()]) * record.copied_results.count
        state.has_shortened_result = record.copied_results.has_shortened
    state.history.append(message)
    if message.role == pb.ROLE_APP or asides.is_aside(message):
        return
    state.awaits_model = message.role != pb.ROLE_ASSISTANT or message.label == PAUSED_LABEL
    if message.role == pb.ROLE_USER:
        state.turns_since_input = 0
    if run is not None and run.id == record.event.run_id:
        _take_into_run(run, message)
    state.reviewed_ids.update(record.reviewed_ids)
    if record.call_id:
        results.late_result_told(state, record.call_id, message)
    if message.label == compacted.RECAP_LABEL:
        state.recap_due_at = 0
        state.had_recap = True
    if message.label == compacted.CONTEXT_LABEL:
        is_typed = record.HasField("context_note")
        note = record.context_note if is_typed else old_notes.read(message, state.briefing.situation)
        state.briefing = state.briefing.after(note)


def input_queued(state: SessionState, record: Record) -> None:
    queued = record.event.input_queued
    state.inputs[queued.input_id] = queued
    state.input_bytes[queued.input_id] = queued.ByteSize()
    state.input_sequences[queued.input_id] = state.sequence
    if not record.says_nothing_new:
        state.user_spoke_at = seconds_of(record.event)
    if queued.steer and state.run is not None:
        wake(state.run, record)


def input_applied(state: SessionState, record: Record) -> None:
    _take_input(state, record.event.input_applied.input_id)
    if state.run is not None:
        state.run.was_given_input = True


def input_discarded(state: SessionState, record: Record) -> None:
    queued = _take_input(state, record.event.input_discarded.input_id)
    if state.run is not None:
        state.run.discarded_inputs.append(queued)


def _take_input(state: SessionState, input_id: str) -> pb.InputQueued:
    del state.input_bytes[input_id], state.input_sequences[input_id]
    return state.inputs.pop(input_id)


def history_compacted(state: SessionState, record: Record) -> None:
    compaction = record.event.compacted
    state.withheld_call_ids |= compacted.withheld_calls(state.history, compaction)
    _withhold_refused(state, compaction)
    state.history = compacted.apply(state.history, compaction)
    state.has_shortened_result |= bool(compaction.result_reader)
    if compaction.is_set_aside:
        numbering.withhold(state, range(1, numbering.count(state) - len(numbering.numbered(state)) + 1))
        state.attachments = {name: at for name, at in state.attachments.items() if at >= compaction.first_kept_sequence}
    state.reported_tokens = state.reported_length = 0
    state.briefing = Briefing()
    state.recap_due_at = state.sequence
    if state.run:
        begin_workaround(state.run, record)


def _withhold_refused(state: SessionState, compaction: pb.Compacted) -> None:
    """No tool may bring back what a provider has refused."""
    sequences, call_ids = set(compaction.withheld_sequences), set(compaction.withheld_call_ids)
    if sequences or call_ids:
        refused = (
            number
            for number, message, result in numbering.numbered(state)
            if (result.call_id in call_ids if message.role == pb.ROLE_TOOL else message.sequence in sequences)
        )
        numbering.withhold(state, refused)
        state.attachments = {name: at for name, at in state.attachments.items() if at not in sequences}


def warning(state: SessionState, run: Run, record: Record) -> None:
    if record.HasField("reduction"):
        state.reductions[record.reduction.model] = record.reduction
        state.recap_was_refused = state.had_recap
    if record.call_id:
        state.reconciled.add(record.call_id)


def forked(state: SessionState, record: Record) -> None:
    """Both the copy and an original that gives up its key log this. Only the original has had a run."""
    inherit(state, record)
    state.has_lost_key = state.last_run is not None


def todos_changed(state: SessionState, record: Record) -> None:
    state.todos = list(record.event.todos_changed.todos)


def skills_changed(state: SessionState, record: Record) -> None:
    state.skills = list(record.event.skills_changed.names)


def _take_into_run(run: Run, message: pb.Message) -> None:
    """A reply opens its calls. A note or a user's message gives the model something new to answer."""
    if message.role == pb.ROLE_ASSISTANT:
        run.replied = True
        run.text = (run.text if run.reminders.pop("resume", 0) else "") + text_of(message.content)
        if message.label == PAUSED_LABEL:
            run.reminders["resume"] = 1
        run.calls = {call.call_id: Call(call) for call in calls_of(message.content)}
    elif message.role == pb.ROLE_NOTE:
        run.fell_silent = False
        run.reminders[message.label] = run.reminders.get(message.label, 0) + 1
    elif message.role == pb.ROLE_USER:
        run.fell_silent = False
        run.healing = None
        run.invalid_steps = 0
        run.reminders.clear()
        run.repeats.clear()
        run.earlier_calls.clear()
