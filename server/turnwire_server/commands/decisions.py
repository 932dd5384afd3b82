"""Admits a decision on an approval: a yes, a no, or a yes with other arguments."""

from dataclasses import replace
from functools import partial

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.calls.hooks import ToolHooks
from turnwire_server.calls.services import Services
from turnwire_server.live.journal import Journal, Journals
from turnwire_server.plugins import Block
from turnwire_server.policy import validation, verdicts
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.gates import GatedCall
from turnwire_server.policy.rules import as_meant_for
from turnwire_server.session.call_messages import call_message
from turnwire_server.session.changes.waits import add_answer
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Change, Transaction
from turnwire_server.session.waits import REPEAT_CAUSES
from turnwire_server.store import runs, waits
from turnwire_server.store.log import SessionRef
from turnwire_server.tools.registry import CALL_AGAIN, InvalidCall, Registry
from turnwire_server.util.errors import conflict, forbidden, invalid

_ARGUMENTS = "approve_edited.arguments_json"


async def prepare(
    journals: Journals, services: Services, caller: Caller, request: pb.Decide | pb.ApproveEdited
) -> tuple[Journal, Change[pb.Ack]]:
    """The approval's session, and the change that decides it."""
    kind = "decide" if isinstance(request, pb.Decide) else "approve_edited"
    decision = pb.ApprovalDecided(
        approval_id=request.approval_id,
        verdict=pb.VERDICT_APPROVED,
        principal=caller.principal,
        reason=validation.remark(request.reason, f"{kind}.reason"),
        approver=validation.label(request.approver, f"{kind}.approver"),
    )
    session_id = await waits.session_of_approval(journals.database, caller.tenant, request.approval_id)
    journal = await journals.open(SessionRef(caller.tenant, session_id))
    rules = services.tool_rules(caller.tenant)
    edited = None
    if isinstance(request, pb.ApproveEdited) or any(rule.names_approvers for rule in rules):
        approval = _pending(journal.state, request.approval_id, journals.clock.now())
        own, run = await _where_asked(journals, journal, approval)
        tool = run.tools[approval.tool_name]
        asked = pb.ToolStarted(tool_name=approval.tool_name, arguments_json=approval.arguments_json)
        gated = GatedCall(asked, tool, run.plan, as_meant_for(tool, rules), own.state.skills)
        approvers = verdicts.approvers(gated, approval.broken_rules, run.info.principal)
        if not approvers.admit(caller.principal) or (caller.end_user and approvers != verdicts.Approvers()):
            raise forbidden(f"a rule leaves this approval to {'someone else' if caller.end_user else approvers}")
        if isinstance(request, pb.ApproveEdited):
            edited = replace(gated, call=await _edited_call(services, own, run, approval, request.arguments_json))
            decision.arguments_json, decision.tool_name = edited.call.arguments_json, edited.call.tool_name
            evidence = await services.evidence.catch_up(own, edited.rules)
            edited.breaches = verdicts.breaches(evidence, edited.rules, run, edited.call, journals.clock.now())
    if isinstance(request, pb.Decide) and not request.approve:
        decision.verdict = pb.VERDICT_DENIED
    return journal, partial(_decide, caller, decision, edited)


def _decide(caller: Caller, decision: pb.ApprovalDecided, edited: GatedCall | None, tx: Transaction) -> pb.Ack:
    approval = _pending(tx.state, decision.approval_id, tx.now)
    # An approval of format 1 has no cause, only its effects.
    may_repeat = approval.cause in REPEAT_CAUSES or tx.run.waits[approval.approval_id].effect_ids
    if caller.user_key is not None and may_repeat:
        raise forbidden("an end user cannot decide an approval of a repeat, or one that follows an unknown outcome")
    if edited is not None:
        if denial := tx.denials.get(edited.call.call_id) or edited.denial():
            raise invalid(_ARGUMENTS, f"the gate {denial.gate!r} refuses these arguments: {denial.reason}")
        if blocking := edited.breaking("block"):
            raise invalid(_ARGUMENTS, f"the gate 'rule' refuses these arguments: {blocking[0].explanation}")
        tx.limit_checks.append(edited.limit_check(spend=False))
    add_answer(tx, Record(event=pb.Event(approval_decided=decision)))
    return pb.Ack(run_id=tx.run.id)


def _pending(state: SessionState, approval_id: str, now: float) -> pb.Approval:
    wait = state.run.waits.get(approval_id) if state.run else None
    if wait is None or wait.answer is not None or not isinstance(wait.request, pb.Approval):
        raise conflict("APPROVAL_SETTLED", f"approval {approval_id} was already decided or withdrawn")
    if wait.expires_at <= now:
        raise conflict("APPROVAL_SETTLED", f"approval {approval_id} has expired")
    return wait.request


async def _where_asked(journals: Journals, journal: Journal, approval: pb.Approval) -> tuple[Journal, Run]:
    """The session and the run that made the call, which may be a sub-agent's."""
    if approval.child_run_id:
        child = await runs.get(journals.database, journal.key.tenant, approval.child_run_id)
        journal = await journals.open(SessionRef(journal.key.tenant, child.session_id))
    if journal.state.run is None:
        raise conflict("APPROVAL_SETTLED", f"approval {approval.approval_id} was withdrawn")
    return journal, journal.state.run


async def _edited_call(
    services: Services, journal: Journal, run: Run, approval: pb.Approval, arguments_json: str
) -> pb.ToolStarted:
    """The call with its new arguments, which have passed the schema and hooks of the run that made it."""
    if not arguments_json.strip():
        raise invalid(_ARGUMENTS, "give a JSON object")
    registry = Registry(run.plan, run.tools)
    hooks = ToolHooks(services.plugins, services.hosts, journal, run.plan)
    try:
        call = pb.ToolCall(call_id=approval.call_id, tool_name=approval.tool_name, arguments_json=arguments_json)
        started = registry.prepare(call, by_model=False)
        hooked, _ = await hooks.before(call_message(run, started))
        is_unchanged = schemas.parse(hooked) == schemas.parse(started.arguments_json)
    except InvalidCall as problem:
        cause = str(problem).removesuffix(CALL_AGAIN)
        raise invalid(_ARGUMENTS, f"{cause} They replace all of the model's arguments.") from None
    except ValueError as problem:
        raise invalid(_ARGUMENTS, str(problem)) from None
    except Block as block:
        raise invalid(_ARGUMENTS, f"a hook blocks them: {block}") from None
    if not is_unchanged:
        raise invalid(_ARGUMENTS, "a hook would change them, so they are not what would run")
    return started
