"""The request for a step, as the log alone decides it, and the digest that shows whether that is what was sent."""

from collections.abc import Sequence
from hashlib import sha256

from turnwire_server.models.interface import ModelRequest, ToolSpec, Turn
from turnwire_server.models.replies import harmony
from turnwire_server.runs import stop_rules
from turnwire_server.session.state import Run

DIGEST_BYTES = 8


def step_request(
    run: Run, system: Sequence[str], turns: Sequence[Turn], tools: tuple[ToolSpec, ...], provider_tools: Sequence[str]
) -> ModelRequest:
    agent = run.plan.agent
    temperature = agent.temperature if agent.HasField("temperature") else None
    if retries := run.reminders.get("leak_retry", 0):
        temperature = min(2, (1 if temperature is None else temperature) + retries * harmony.TEMPERATURE_STEP)
    return ModelRequest(
        system,
        turns,
        tools,
        forbid_tools=stop_rules.on_last_step(run),
        temperature=temperature,
        max_output_tokens=agent.max_output_tokens or None,
        reasoning_effort=agent.reasoning_effort or None,
        shows_reasoning=True,
        output_schema_json=agent.output_schema_json or None,
        provider_tools=tuple(provider_tools),
    )


class RequestDigests:
    """Digests one run's requests. Each step hashes only the turns that are new, however long the history is."""

    def __init__(self) -> None:
        self._prompt: tuple[list[str], tuple[ToolSpec, ...]] | None = None
        self._prompt_digest = b""
        self._settled: list[Turn] = []
        """The turns in `_settled_hash`. The last of a request is never among them, since it may yet gain a message."""
        self._settled_hash = sha256()

    def digest(self, request: ModelRequest) -> bytes:
        turns = list(request.turns)
        if len(turns) <= len(self._settled) or turns[: len(self._settled)] != self._settled:
            self._settled = []
            self._settled_hash = sha256()
        for turn in turns[len(self._settled) : -1]:
            self._settled_hash.update(_as_bytes(turn))
            self._settled.append(turn)
        whole = self._settled_hash.copy()
        whole.update(b"".join(map(_as_bytes, turns[-1:])))
        whole.update(self._digest_of_prompt(request))
        settings = (request.forbid_tools, request.temperature, request.max_output_tokens, request.reasoning_effort)
        whole.update(repr((*settings, request.output_schema_json, request.provider_tools)).encode())
        return whole.digest()[:DIGEST_BYTES]

    def _digest_of_prompt(self, request: ModelRequest) -> bytes:
        if (prompt := (list(request.system), request.tools)) != self._prompt:
            self._prompt = prompt
            tools = (text for tool in request.tools for text in (tool.name, tool.description, tool.schema_json))
            self._prompt_digest = sha256("\0".join([*request.system, *tools]).encode(errors="replace")).digest()
        return self._prompt_digest


def _as_bytes(turn: Turn) -> bytes:
    return b"\0".join([turn.role.encode(), *[block.SerializeToString() for block in turn.blocks]])
