"""What a set of rules needs to know of one conversation, and their verdicts on its calls."""

import heapq
from collections.abc import Hashable, Iterable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

from turnwire import v1 as pb
from turnwire_server.expressions import ExpressionError, Functions, Unanswerable, exact
from turnwire_server.policy import whole_words
from turnwire_server.policy.requirements import RESULT_FIELDS, Requirement
from turnwire_server.policy.typed_text import TypedText
from turnwire_server.session.passages import names_in_run
from turnwire_server.session.record_pb2 import BoundTool, Passage
from turnwire_server.session.state import Run
from turnwire_server.util import long_work
from turnwire_server.util.tool_patterns import covers

MAX_VALUES = 50_000
"""How many values `args` or `results` can give a rule. CEL cannot be stopped while it takes them."""
CHARACTERS_PER_VALUE = 500
"""So that the longest result fits."""
BYTES_PER_VALUE = 500
LONG_PASSAGE_BYTES = 200_000
MAX_SEARCHED_VALUES = 200_000
MAX_WORDS = 4_000_000
"""In characters. Past these two, what is not found is an error, since it may have been there."""
_PLACE = ""
_NO_JSON = "a result has no `json`: its text is not JSON, or was cut for its size"

ToolNames = tuple[str, ...]


@dataclass(slots=True)
class _ToolResults:
    """One tool's results as one rule reads them."""

    results: list[dict[str, Any]] = field(default_factory=list)
    values: int = 0


class _Result:
    """A result's fields, each parsed only if a rule reads it."""

    def __init__(self, passage: Passage) -> None:
        self._passage = passage
        self.tool = passage.tool_names[0]

    @cached_property
    def text(self) -> str:
        return "\n".join(self._passage.texts)

    @cached_property
    def args(self) -> Any:
        return exact.parse(self._passage.arguments_json or "{}")

    @cached_property
    def json(self) -> Any:
        try:
            return exact.parse(self.text)
        except ValueError:
            if len(self._passage.texts) < 2:
                raise
            return list(map(exact.parse, self._passage.texts))  # MCP servers give a list as a block for each item.


class Evidence:
    """Takes a conversation's passages in order, and keeps only what its requirements can read."""

    def __init__(self, requirements: Iterable[Requirement]) -> None:
        self.requirements = frozenset(requirements)
        self._reads_words = any(each.reads_words for each in self.requirements)
        self._words = TypedText(MAX_WORDS)
        self._answers: list[Passage] = []
        self._readers: dict[ToolNames, tuple[list[Requirement], bool]] = {}
        self._listings: dict[Requirement, dict[ToolNames, _ToolResults]] = {each: {} for each in self.requirements}
        self._values: dict[ToolNames, set[tuple[str | None, Hashable]]] = {}
        self._broken: frozenset[ToolNames] = frozenset()
        """The searched tools with a result that only begins as JSON."""
        self._searched_values = 0
        self._counted: set[Hashable] = set()

    def add(self, passage: Passage) -> None:
        if passage.author == Passage.AUTHOR_USER and self._reads_words:
            if passage.offered:
                self._answers.append(passage)
            for text in () if passage.offered else passage.texts:
                self._words.add(text)
        elif passage.status == pb.TOOL_STATUS_OK and passage.author != Passage.AUTHOR_PAGE:
            self._add_result(passage)

    async def take(self, passage: Passage) -> None:
        """As `add`, without holding up other runs while a long result is parsed."""
        await long_work.run(partial(self.add, passage), on_thread=passage.ByteSize() > LONG_PASSAGE_BYTES)

    def reads(self, tool: BoundTool) -> bool:
        """Whether anything in this tool's results could be kept."""
        return tool.definition.name == "ask_user" or any(self._readers_of(tuple(names_in_run(tool))))

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        listed = sum(each.values for listings in self._listings.values() for each in listings.values())
        return 2 * self._words.length + BYTES_PER_VALUE * (listed + self._searched_values + len(self._counted))

    def copy(self) -> "Evidence":
        """For a sub-agent, which goes on from its parent's."""
        other = copy(self)
        other._words = self._words.copy()
        other._listings = {
            requirement: {names: _ToolResults(list(each.results), each.values) for names, each in listings.items()}
            for requirement, listings in self._listings.items()
        }
        other._values = {names: set(values) for names, values in self._values.items()}
        other._answers, other._counted = list(self._answers), set(self._counted)
        return other

    def judge(self, requirement: Requirement, run: Run, call: pb.ToolStarted, now: float) -> str | None:
        """None if the call meets the requirement. Otherwise why that had no value, or nothing if it was false."""
        results = partial(self._results, requirement)
        functions: Functions = {"results": results, "returned": self._returned, "user_said": self._user_said}
        try:
            answer = requirement.evaluate(_variables(requirement, run, call, now), functions)
        except ExpressionError as error:
            return _NO_JSON if error.cause == "there is no key 'json'" else error.cause
        except ValueError as error:
            return str(error)
        return None if answer is True else "" if answer is False else "it gave neither true nor false"

    def _add_result(self, passage: Passage) -> None:
        names = tuple(passage.tool_names)
        listers, is_searched = self._readers_of(names)
        if not (listers or is_searched) or self._was_counted(passage):
            return
        result = _Result(passage)
        for requirement in listers:
            listing = self._listings[requirement].setdefault(names, _ToolResults())
            if listing.values <= MAX_VALUES:
                fields = _fields_read(requirement, result)
                listing.values += _count(fields)
                if listing.values <= MAX_VALUES:
                    # Its place keeps two results apart, though they agree in all that is read of them.
                    listing.results.append({**_usable(fields), _PLACE: len(self._counted)})
        if is_searched and passage.author == Passage.AUTHOR_TOOL and self._searched_values <= MAX_SEARCHED_VALUES:
            values = self._values.setdefault(names, set())
            known = len(values)
            try:
                if _count(result.json, MAX_SEARCHED_VALUES) > MAX_SEARCHED_VALUES:
                    self._searched_values = MAX_SEARCHED_VALUES + 1
                    return
                _as_key(result.json, None, values)
                self._searched_values += len(values) - known + len(result.text) // CHARACTERS_PER_VALUE
            except ValueError:
                self._broken |= {names} if result.text.lstrip().startswith(("{", "[")) else set()

    def _readers_of(self, names: ToolNames) -> tuple[list[Requirement], bool]:
        """The requirements that list such a tool's results, and whether any searches them."""
        if names not in self._readers:
            listers = [each for each in self.requirements if any(covers(pattern, *names) for pattern in each.listed)]
            is_searched = any(covers(pattern, *names) for each in self.requirements for pattern in each.searched)
            self._readers[names] = (listers, is_searched)
        return self._readers[names]

    def _was_counted(self, passage: Passage) -> bool:
        """One effect counts once, though a note quotes it, or its idempotent tool gives the same answer again."""
        call_id = passage.call_id or len(self._counted)
        answer = (call_id, hash(tuple(passage.texts)))
        if (call_id if passage.is_quoted else answer) in self._counted:
            return True
        self._counted.update((call_id, answer))
        return False

    def _results(self, requirement: Requirement, pattern: object) -> list[dict[str, Any]]:
        listings = [each for names, each in self._listings[requirement].items() if covers(_text(pattern), *names)]
        if len(listings) == 1 and listings[0].values <= MAX_VALUES:
            return listings[0].results
        if sum(each.values for each in listings) > MAX_VALUES:
            raise Unanswerable(f"what it reads of the results is over {MAX_VALUES:,} values")
        return list(heapq.merge(*(each.results for each in listings), key=itemgetter(_PLACE)))

    def _returned(self, value: object, pattern: object, *under: object) -> bool:
        wanted = (_text(under[0]) if under else None, _as_key(value, None, set()))
        holders = [names for names, values in self._values.items() if wanted in values]
        if any(fnmatchcase(name, _text(pattern)) for names in holders for name in names):
            return True
        # Under a `!`, false would let the call through.
        if any(covers(_text(pattern), *names) for names in holders):
            raise Unanswerable("`returned` needs the exact spelling of a tool's name")
        if any(covers(_text(pattern), *names) for names in self._broken):
            raise Unanswerable(_NO_JSON)
        if self._searched_values > MAX_SEARCHED_VALUES:
            raise Unanswerable(f"the results that rules search have over {MAX_SEARCHED_VALUES:,} values")
        return False

    def _user_said(self, value: object) -> bool:
        if not isinstance(value, str) and exact.value_of(value) is None:
            raise Unanswerable("user_said takes one text or number")
        if any(map(self._words.has_whole, spellings := whole_words.spellings(value))):
            return True
        if any(whole_words.is_typed_in(answer, spellings) for answer in self._answers):
            return True
        if not self._words.is_whole:
            raise Unanswerable(f"the user has written over {MAX_WORDS:,} characters")
        return False


def _variables(requirement: Requirement, run: Run, call: pb.ToolStarted, now: float) -> dict[str, Any]:
    variables: dict[str, Any] = {"tool": call.tool_name} if "tool" in requirement.variables else {}
    if "args" in requirement.variables:
        arguments = exact.parse_valid(call.arguments_json or "{}")
        if _count(trimmed := requirement.trimmed("args", arguments)) > MAX_VALUES:
            raise Unanswerable(f"what it reads of the arguments is over {MAX_VALUES:,} values")
        requirement.check_case("args", arguments)
        variables["args"] = exact.with_numbers(trimmed)
    if "run" in requirement.variables:
        plan = run.plan
        agent = plan.stored.extends or plan.agent.name  # Or else a tenant could extend an agent to shed its rules.
        facts = {"user_key": plan.user_key, "agent": agent, "unattended": plan.unattended}
        variables["run"] = facts | {"metadata": dict(run.info.metadata)}
    if "now" in requirement.variables:
        variables["now"] = datetime.fromtimestamp(now, UTC)
    return variables


def _fields_read(requirement: Requirement, result: _Result) -> dict[str, Any]:
    fields = {}
    for name in RESULT_FIELDS:
        if name in requirement.fields:
            with suppress(ValueError):
                fields[name] = requirement.trimmed(name, getattr(result, name))
    return fields


def _usable(fields: dict[str, Any]) -> dict[str, Any]:
    usable = {}
    for name, value in fields.items():
        with suppress(Unanswerable):
            usable[name] = exact.with_numbers(value)
    return usable


def _count(value: object, most: int = MAX_VALUES) -> int:
    """It stops once that is too many."""
    values = [value]
    count = 0
    while values and count + len(values) <= most:
        value = values.pop()
        count += 1 + (len(value) // CHARACTERS_PER_VALUE if isinstance(value, str) else 0)
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    return count + len(values)


def _as_key(value: Any, under: str | None, found: set[tuple[str | None, Hashable]]) -> Hashable:
    """A value as a set can hold it. It and all in it are added to `found`, alone and under their nearest keys."""
    key: Hashable = value
    if isinstance(value, dict):
        key = frozenset((name, _as_key(inner, name, found)) for name, inner in value.items())
    elif isinstance(value, list):
        key = tuple(_as_key(inner, under, found) for inner in value)
    elif isinstance(value, exact.Digits):
        key = exact.number(value)
    elif isinstance(value, bool):
        key = (bool, value)  # Python takes True for 1.
    found.update(((None, key), (under, key)))
    return key


def _text(given: object) -> str:
    if not isinstance(given, str):
        raise Unanswerable("a pattern or a field is not text")
    return given
