"""Admits `resolve_call`: the result of a call that waits or has an unknown outcome, and who may supply it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.commands import answers
from turnwire_server.commands.screening import Screen
from turnwire_server.files import extraction
from turnwire_server.live.journal import Journal, Journals
from turnwire_server.policy import validation
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.settings import Policies, TenantPolicy
from turnwire_server.redaction.settings import joined
from turnwire_server.session import call_messages
from turnwire_server.session.bound_tools import DELEGATE, HOST
from turnwire_server.session.changes.results import resolve
from turnwire_server.session.content import text_of
from turnwire_server.session.questions import is_question_id
from turnwire_server.session.record_pb2 import BoundTool, ResolvableCall
from turnwire_server.session.state import SessionState
from turnwire_server.session.transaction import Change, Transaction
from turnwire_server.session.waits import Request
from turnwire_server.store import runs, sessions, toolsets
from turnwire_server.store.databases.base import Database
from turnwire_server.store.log import SessionRef
from turnwire_server.tools import results
from turnwire_server.tools.hosts.sharing import Sharing
from turnwire_server.util import long_work
from turnwire_server.util.errors import Refused, conflict, forbidden, invalid, not_found, over_limit


async def in_tenant_of(journals: Journals, sharing: Sharing, caller: Caller, request: pb.ResolveCall) -> Caller:
    """The caller, or else the bare host that it is in the session's tenant, if it serves that."""
    if caller.principal in sharing.sharers:
        tenant = await journals.tenant_of(validation.label(request.session_id, "resolve_call.session_id"))
        if tenant and sharing.serves(caller.tenant, caller.principal, tenant):
            return caller._replace(tenant=tenant, scopes=frozenset(["host"]), host_tenant=caller.tenant)
    return caller


async def prepare(
    journals: Journals, policies: Policies, screen: Screen, caller: Caller, request: pb.ResolveCall
) -> tuple[Journal, Change[pb.Ack]]:
    """The session in which the call is resolved, and the change that resolves it."""
    if not request.session_id:
        raise invalid("resolve_call.session_id", "name the session")
    output = await _output(request)
    key = SessionRef(caller.tenant, request.session_id)
    call_id = _logged_id((await journals.open(key)).state, request.call_id)
    journal = await _highest_session(journals, key, call_id)
    if (question := answers.find_question(journal.state, call_id)) and not caller.host_tenant:
        caller.require("run")
        assert journal.state.run is not None
        output = await _screened(
            journals, policies, screen, caller, question.request, journal.state.run.plan.redact, output
        )
        return journal, partial(answers.answer, call_id, caller.principal, output)
    call = _find_for(caller, journal.state, call_id, journals.clock.now())
    policy = policies.tenant(caller.tenant)
    is_owner = bool(caller.host_tenant) or await _owns_toolset(journals.database, policy, caller, call.tool)
    _check_may_resolve(caller, is_owner, call)
    output = await _screened(journals, policies, screen, caller, call.info, call.redact, output)
    return journal, partial(_resolve, caller, is_owner, call_id, output, not screen.has_result_hooks)


async def _screened(
    journals: Journals,
    policies: Policies,
    screen: Screen,
    caller: Caller,
    about: Request,
    redact: Sequence[str],
    output: pb.ToolOutput,
) -> pb.ToolOutput:
    if not (screen.has_hooks or redact or policies.redact_anywhere()):
        return output
    run = await runs.get(journals.database, caller.tenant, about.run_id)
    screen.use(joined(redact, policies.redact_for(run.name)), run)
    if isinstance(about, pb.PendingCall) and about.HasField("question"):  # Its tool acts on the answer.
        await screen.check_arguments(text_of(output.content), "resolve_call.content")
    content = await screen.content(list(output.content), "resolve_call.content", is_data=True)
    details = await screen.text(output.details_json, "resolve_call.details_json", is_data=True)
    return await _checked(content, details, output.is_error)


def _logged_id(state: SessionState, call_id: str) -> str:
    """An idempotent tool that got a repeat under an earlier call's id knows it only by that."""
    if not (state.run and call_id):
        return call_id
    return next((call.id for call in state.run.open_calls() if call.sent_as == call_id), call_id)


async def _output(request: pb.ResolveCall) -> pb.ToolOutput:
    content = validation.content(request.content, "resolve_call.content")
    await extraction.read_input(content, "resolve_call.content")
    return await _checked(content, request.details_json, request.is_error)


async def _checked(content: list[pb.Block], details_json: str, is_error: bool) -> pb.ToolOutput:
    """A host's result is cut to size, since it cannot be asked for another. This one is refused, and can be mended."""
    output = pb.ToolOutput(content=content, details_json=details_json, is_error=is_error)
    try:
        if 0 < len(details_json) <= results.MAX_DETAILS_BYTES:
            schemas.parse(details_json)
    except ValueError as error:
        raise invalid("resolve_call.details_json", f"it is not valid JSON: {error}") from None
    if (await long_work.run(partial(results.coerce, output))).truncated:
        limits = f"{results.MAX_TEXT_BYTES >> 20} MiB of text, {results.MAX_FILE_BYTES >> 20} MiB of images and PDFs"
        raise over_limit(
            f"a result holds up to {limits} and {results.MAX_DETAILS_BYTES >> 10} KiB of details", "resolve_call"
        )
    await results.mask_error(output)
    return output


async def _highest_session(journals: Journals, key: SessionRef, call_id: str) -> Journal:
    """A sub-agent's call is resolved in the session at the top, whose worker passes the result down."""
    while parent_id := (await sessions.get(journals.database, key)).parent_session_id:
        parent = await journals.open(SessionRef(key.tenant, parent_id))
        above = parent.state
        if not (
            call_id in above.pending_calls() or call_id in above.resolutions or answers.find_question(above, call_id)
        ):
            break
        key = parent.key
    return await journals.open(key)


def _find_for(caller: Caller, state: SessionState, call_id: str, now: float) -> ResolvableCall:
    """A host of another tenant finds only the calls that were sent to it, and learns nothing of the rest."""
    if not caller.host_tenant:
        return _find(state, call_id, now)
    with suppress(Refused):
        call = _find(state, call_id, now)
        if call_messages.was_sent_to(call, caller.host_tenant, caller.principal):
            return call
    hint = f"none that was sent to {caller.principal!r} waits or has an unknown outcome here"
    raise not_found("call", call_id, "resolve_call.call_id", hint)


def _find(state: SessionState, call_id: str, now: float) -> ResolvableCall:
    if earlier := state.resolutions.get(call_id):
        return earlier.call
    if pending := state.pending_calls().get(call_id):
        return pending
    run = state.run
    if run is None or (call := run.calls.get(call_id)) is None or call.result is not None:
        raise _not_pending(state, call_id)
    if not call.token:
        raise conflict("CALL_NOT_DISPATCHED", f"call {call_id} has not been sent to its tool, so it has no result")
    running = call_messages.describe_now(run, call, pb.CALL_STATE_WAITING, now)
    if running.tool.source == DELEGATE:
        raise conflict(
            "SUB_AGENT", f"call {call_id} is a sub-agent that is at work; resolve the calls that it waits for"
        )
    return running


def _not_pending(state: SessionState, call_id: str) -> Refused:
    if is_question_id(call_id):
        return conflict("CALL_SETTLED", f"question {call_id[:200]} is not open in this session")
    answered = (block.tool_result.call_id for message in state.history for block in message.content)
    if call_id and ((state.run and call_id in state.run.calls) or call_id in answered):
        return conflict("CALL_SETTLED", f"call {call_id} already has its result")
    return not_found("call", call_id, "resolve_call.call_id", "none with this id waits or has an unknown outcome here")


async def _owns_toolset(database: Database, policy: TenantPolicy, caller: Caller, tool: BoundTool) -> bool:
    if tool.source != HOST or tool.host_tenant or "host" not in caller.scopes:
        return False
    if tool.owner:
        return tool.owner == caller.principal
    if (owners := policy.toolset_owners.get(tool.origin)) is not None:
        return caller.principal in owners
    registered = (await toolsets.get(database, [caller.tenant], tool.origin)).get(caller.tenant)
    return registered is not None and registered.principal == caller.principal


def _check_may_resolve(caller: Caller, is_owner: bool, call: ResolvableCall) -> None:
    is_trusted = caller.user_key is None and (is_owner or "approve" in caller.scopes)
    if not (is_trusted or (call.info.caller_may_resolve and "run" in caller.scopes)):
        raise forbidden(f"to resolve this call, {caller.principal!r} must own its toolset or have the scope 'approve'")


def _resolve(
    caller: Caller, is_owner: bool, call_id: str, output: pb.ToolOutput, has_no_plugin_hook: bool, tx: Transaction
) -> pb.Ack:
    call = _find_for(caller, tx.state, call_id, tx.now)
    _check_may_resolve(caller, is_owner, call)
    if (earlier := tx.state.resolutions.get(call_id)) is None:
        resolve(tx, call, output, caller.principal, has_no_plugin_hook=has_no_plugin_hook)
    elif earlier.digest != call_messages.digest(output):
        raise conflict("CALL_SETTLED", f"call {call_id} has already been given another result")
    return pb.Ack(run_id=call.info.run_id)
