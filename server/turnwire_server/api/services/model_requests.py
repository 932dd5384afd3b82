"""Rebuilds the request that a step sent to its model, and streams it. No plugin is called for this."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from turnwire import v1 as pb
from turnwire_server.context import prompt
from turnwire_server.context.conversation import Conversation
from turnwire_server.models.fitting.fitter import RequestFitter
from turnwire_server.models.interface import ModelRequest, Turn
from turnwire_server.models.routing.catalog import Models
from turnwire_server.plugins import Plugins
from turnwire_server.runs.step_request import RequestDigests, step_request
from turnwire_server.session.bound_tools import hidden_tools
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import Reduction
from turnwire_server.session.state import Run, SessionState
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.tools.registry import Registry
from turnwire_server.util.errors import Refused, not_found

PART_BYTES = 1 << 20
_LEFT_OUT = "[This part is over 1 MiB, and is left out here.]"


@dataclass
class _LoggedCall:
    """A model call, with the session and the run as they stood when it began."""

    started: pb.ModelCallStarted
    state: SessionState
    run: Run
    digest: bytes = b""


async def frames(
    log: Log, models: Models, key: SessionRef, asked: pb.GetModelRequestRequest
) -> Iterator[pb.ModelRequest]:
    """The request, in pieces that a reader merges."""
    step = asked.step
    call = await _last_call_of(log, key, asked.run_id, step, asked.model_call)
    if call is None and asked.model_call:
        raise not_found("model request", str(asked.model_call), "model_call", f"step {step} made no such call")
    if call is None:
        raise not_found("model request", str(step), "step", "the run has no such step, or it asked no model")
    request = await _rebuild(call, models)
    head = pb.ModelRequest(
        step=step,
        model_call=call.started.model_call,
        model=call.started.model,
        forbid_tools=request.forbid_tools,
        temperature=request.temperature,
        max_output_tokens=request.max_output_tokens or 0,
        reasoning_effort=request.reasoning_effort or "",
        provider_tools=request.provider_tools,
    )
    if call.digest:
        matches = RequestDigests().digest(request) == call.digest
        head.digest_check = pb.DIGEST_CHECK_MATCHES if matches else pb.DIGEST_CHECK_DIFFERS
    return _merged_into_frames(head, _parts(request))


async def _last_call_of(log: Log, key: SessionRef, run_id: str, step: int, model_call: int) -> _LoggedCall | None:
    state = SessionState()
    found = None
    async for record in log.records(key, whole=False):
        event = record.event
        run = fold(state, record)
        if run is None or run.id != run_id:
            continue
        if run.receipt.steps > step or event.HasField("run_ended"):
            break
        if event.HasField("model_call_started") and not event.model_call_started.auxiliary:
            if run.receipt.steps == step and model_call in (0, event.model_call_started.model_call):
                found = _LoggedCall(event.model_call_started, state.copy(), run.copy())
        elif found and event.model_call_ended.model_call == found.started.model_call:
            found.digest = record.request_digest
    return found


async def _rebuild(call: _LoggedCall, models: Models) -> ModelRequest:
    plan = call.run.plan
    turns = await Conversation(Plugins([], 0)).read(call.state.history)
    registry = Registry(plan)
    tools = registry.specs(hidden_tools(plan, call.state.skills))
    if call.state.has_shortened_result:
        tools = registry.with_reader(tools)
    request = step_request(call.run, prompt.system_blocks(plan.prompt), turns, tools, plan.provider_tools)
    with suppress(Refused):  # The model may have left the config. The digest then says whether that matters.
        model = models.resolve(call.started.model)
        reduction = call.state.reductions.get(model.name) or Reduction(model=model.name)
        request = await RequestFitter(model.name, model.profile, reduction).fit(request)
    return request


def _parts(request: ModelRequest) -> Iterator[pb.ModelRequest]:
    """Everything that may be large, in order, and none of it much over `PART_BYTES`."""
    schema = pb.ModelRequest(output_schema_json=request.output_schema_json or "")
    yield _if_it_fits(schema, pb.ModelRequest(output_schema_json=_LEFT_OUT))
    for text in request.system:
        yield _if_it_fits(pb.ModelRequest(system=[text]), pb.ModelRequest(system=[_LEFT_OUT]))
    for tool in request.tools:
        whole = pb.ToolDefinition(name=tool.name, description=tool.description, input_schema_json=tool.schema_json)
        short = pb.ToolDefinition(name=tool.name, description=_LEFT_OUT)
        yield _if_it_fits(pb.ModelRequest(tools=[whole]), pb.ModelRequest(tools=[short]))
    for turn in request.turns:
        yield from _parts_of_turn(turn)


def _parts_of_turn(turn: Turn) -> Iterator[pb.ModelRequest]:
    role = pb.ROLE_USER if turn.role == "user" else pb.ROLE_ASSISTANT

    def part(*blocks: pb.Block) -> pb.ModelRequest:
        return pb.ModelRequest(messages=[pb.Message(role=role, model=turn.issuer, content=blocks)])

    if (whole := part(*turn.blocks)).ByteSize() <= PART_BYTES:
        yield whole
    else:
        for block in turn.blocks:
            yield _if_it_fits(part(block), part(pb.Block(text=_LEFT_OUT)))


def _if_it_fits(part: pb.ModelRequest, stand_in: pb.ModelRequest) -> pb.ModelRequest:
    stand_in.abridged = True
    return part if part.ByteSize() <= PART_BYTES else stand_in


def _merged_into_frames(frame: pb.ModelRequest, parts: Iterator[pb.ModelRequest]) -> Iterator[pb.ModelRequest]:
    size = 0
    for part in parts:
        if size > PART_BYTES:
            yield frame
            frame = pb.ModelRequest()
            size = 0
        frame.MergeFrom(part)
        size += part.ByteSize()
    yield frame
