"""Builds a step's model request, with its notes and hooks, and compacts a history that has grown too large."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.context import compaction, notes, prompt, recap, skills, tokens
from turnwire_server.context.conversation import Conversation
from turnwire_server.live.attempt import Attempt
from turnwire_server.models.interface import ModelRequest, ToolSpec, Turn
from turnwire_server.plugins import Block
from turnwire_server.runs.model_calls import ModelCalls
from turnwire_server.runs.step_request import step_request
from turnwire_server.session import numbering
from turnwire_server.session.bound_tools import hidden_tools
from turnwire_server.session.compacted import SUMMARY_LABEL, is_note
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.state import Briefing, SessionState, Situation
from turnwire_server.session.transaction import Transaction
from turnwire_server.skills.library import Skill, load_skills
from turnwire_server.tools.earlier_results import transformed
from turnwire_server.tools.registry import Registry
from turnwire_server.util import long_work
from turnwire_server.util.tool_patterns import covers

REQUEST_HOOKS = ("transform_context", "convert_message", "before_model")
_SMALLEST_WINDOW = 500
_WINDOW_PER_EFFECT = 2500
"""Tokens of the window for each effect that a recap quotes, so that it takes a tenth at most."""


class RequestBuilder:
    """Builds the model requests of one attempt, and compacts the history that goes into them."""

    def __init__(self, attempt: Attempt, services: Services, registry: Registry) -> None:
        self._attempt = attempt
        self._services = services
        self._registry = registry
        self._plan = attempt.plan
        agent = attempt.plan.agent
        self.models = ModelCalls(attempt, services, [agent.model, *agent.fallback_models])
        self.auxiliary = ModelCalls(attempt, services, [agent.auxiliary_model], auxiliary=True)
        self._conversation = Conversation(services.plugins)
        self.is_hooked = any(services.plugins.hooks[name] for name in REQUEST_HOOKS)
        self._system = prompt.system_blocks(attempt.plan.prompt)
        self._skills: Mapping[str, Skill] = {}
        self._all_tools = registry.specs()
        tools_text = "".join(f"{tool.name} {tool.description} {tool.schema_json}" for tool in self._all_tools)
        self._overhead = tokens.estimate_text("".join(self._system) + tools_text)
        self._switched_off: set[str] = set()
        self._compacted_at_step: int | None = None
        self._recapped_at = 0
        self._signals = dict(attempt.plan.signals)

    async def load_skills(self) -> None:
        if self._plan.skill_folders:
            self._skills, _ = await asyncio.to_thread(load_skills, self._plan.skill_folders)
        for name in self._plan.skill_names:
            if name not in self._skills:
                self._warn(f"the skill {name!r} can no longer be read, so the run goes on without its instructions")

    def update_note(self, tx: Transaction) -> None:
        """What changes between steps is appended, so that all before it stays cached."""
        told = tx.state.briefing
        if (now := self._situation(tx.state)) == told.situation:
            return
        for name, instructions in now.skills.items():
            if instructions != self._skills[name].body:
                tx.warn(f"the skill {name!r} is cut short: skills may fill half of the model's window")
        tx.add(pb.Event(message_added=notes.context_note(told, now)), Record(context_note=told.note_for(now)))

    def note_after_compaction(self) -> pb.Message:
        """The note that `update_note` would add once a compaction has removed the earlier ones."""
        state = self._attempt.state
        return notes.context_note(Briefing(), self._situation(replace(state, briefing=Briefing())))

    def _situation(self, state: SessionState) -> Situation:
        active = tuple([self._skills[name] for name in state.skills if name in self._skills])
        fitted = skills.instructions(active, self.models.model.context_window // 2)
        return Situation(fitted, self._signals)

    def owes_recap(self, state: SessionState) -> bool:
        return state.recap_due_at not in (0, self._recapped_at)

    async def add_recap(self) -> None:
        state = self._attempt.state
        self._recapped_at = state.recap_due_at
        most = min(recap.MAX_EFFECTS, max(1, self.models.model.context_window // _WINDOW_PER_EFFECT))
        if note := await recap.recap(self._services.database, self._attempt.session_id, state.history, most):
            if state.recap_was_refused:
                del note.event.message_added.content[1:]
            self._attempt.stage(partial(Transaction.add, event=note.event, envelope=note))

    def needs_compaction(self, tx: Transaction) -> bool:
        limit = compaction.threshold(self.models.model.context_window, self._services.compaction)
        return self._compacted_at_step != tx.run.receipt.steps and self._size(tx.state) >= limit

    async def compact(self, *, force: bool, history: list[pb.Message] | None = None) -> pb.Compacted | None:
        """A compaction of the session's history, or of this one. None if nothing can be shortened."""
        state = self._attempt.state
        self._compacted_at_step = self._attempt.run.receipt.steps
        # A compaction refers to messages by sequence, which those that a hook adds do not have.
        logged = [each for each in await self.history(history) if each.sequence or is_note(each, SUMMARY_LABEL)]
        if history in (None, state.history):
            size = await long_work.run(partial(self._size, state), on_thread=True)
            note_tokens = tokens.estimate_blocks(notes.context_note(Briefing(), state.briefing.situation).content)
        else:
            size = self._overhead + await long_work.run(partial(tokens.estimate, logged), on_thread=True)
            note_tokens = 0  # Its notes went with the compaction that made it.
        for summariser_window in self._summariser_windows(size):
            self.auxiliary.failure = ""
            self.auxiliary.was_refused = self.auxiliary.was_interrupted = False
            compacted = await compaction.compact(
                logged,
                todos=state.todos,
                pointers=compaction.Pointers(self._plan.result_reader, numbering.by_call_id(state)),
                tokens=size,
                overhead=self._overhead,
                note_tokens=note_tokens,
                window=self.models.model.context_window,
                settings=self._services.compaction,
                force=force,
                summarise=self.auxiliary.ask,
                summariser_window=summariser_window,
            )
            if not self.auxiliary.was_refused:
                break
        return compacted

    def _summariser_windows(self, size: int) -> list[int]:
        """The windows to try in turn. Within a step a request of `size` has been refused, so a summary's may be."""
        summariser = self.auxiliary.model
        if self._attempt.run.open_step is None:
            return [summariser.context_window]
        windows = [max(min(size, summariser.context_window) // divisor, _SMALLEST_WINDOW) for divisor in (1, 3, 9)]
        if not summariser.window_is_guessed:
            windows[0] = summariser.context_window
        return list(dict.fromkeys(windows))

    def adopt(self, compacted: pb.Compacted, envelope: Record | None = None) -> None:
        # An abort or the time budget may have cut the summary short, and a poor one would outlast this run.
        if self._attempt.run.abort is None and not self.auxiliary.was_interrupted:
            if compacted.summary and self.auxiliary.failure:
                self._warn(f"a digest takes the place of the summary: {self.auxiliary.failure}")
            self._attempt.stage(partial(Transaction.add, event=pb.Event(compacted=compacted), envelope=envelope))

    async def history(self, instead: list[pb.Message] | None = None) -> list[pb.Message]:
        """All that any model may be shown, the summariser included. Raises `Block` if a hook says no."""
        history = self._attempt.state.history if instead is None else instead
        return await transformed(self._services.plugins, self._attempt.info, history)

    async def request(self, history: list[pb.Message] | None = None) -> ModelRequest:
        """The input for the open step, from the session's history or this one. Raises `Block` if a hook says no."""
        run = self._attempt.run
        plugins = self._services.plugins
        turns = await self._conversation.read(await self.history(history))
        if plugins.hooks["transform_context"] and not _has_something_to_answer(turns):
            raise Block("the hook transform_context left the model nothing to answer")
        provider_tools = await self._provider_tools() if self._plan.provider_tools else ()
        request = step_request(run, self._system, turns, self._tools(), provider_tools)
        for hook in plugins.hooks["before_model"]:
            await plugins.gate(hook, run.info, request)
        return request

    async def _provider_tools(self) -> tuple[str, ...]:
        """Those that no kill switch matches now. They pass no gate, so they are checked before each request."""
        switches = await self._services.kill_switches(self._attempt.tenant)
        names = self._plan.provider_tools
        off = {name for name in names if any(covers(switch.tool_pattern, name) for switch in switches)}
        for name in sorted(off - self._switched_off):
            self._warn(f"an operator has switched {name} off, so the model goes without it")
        self._switched_off = off
        return tuple(name for name in names if name not in off)

    def _tools(self) -> tuple[ToolSpec, ...]:
        if self._registry.searches:
            return self._all_tools
        state = self._attempt.state
        hidden = hidden_tools(self._plan, state.skills)
        tools = self._registry.specs(hidden) if hidden else self._all_tools
        return self._registry.with_reader(tools) if state.has_shortened_result else tools

    def _warn(self, message: str) -> None:
        self._attempt.stage(partial(Transaction.warn, message=message))

    def _size(self, state: SessionState) -> int:
        if state.reported_tokens:
            return state.reported_tokens + tokens.estimate(state.history[state.reported_length :])
        return self._overhead + tokens.estimate(state.history)


def _has_something_to_answer(turns: list[Turn]) -> bool:
    """The user spoke last, or the provider paused amid its own tools."""
    if not turns:
        return False
    return turns[-1].role == "user" or any(block.HasField("provider_tool_use") for block in turns[-1].blocks)
