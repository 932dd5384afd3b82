"""`turnwire rules`: tries a draft's rules on the calls that are stored."""

import json as json_module
import re
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from turnwire import TurnwireError
from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.durations import duration_of
from turnwire_server.cli.terminal import note, one_line, show
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.settings import read_toml
from turnwire_server.util.wording import count, with_reason

app = App(name="rules")
MAX_SHOWN = 10
PROGRESS_SECONDS = 5
"""Between lines of progress, where they cannot overwrite each other."""
Link = Callable[[str], str]
"""Where to see the run with this id."""


@app.command
async def backtest(
    draft: Path,
    /,
    *,
    since: Annotated[str | None, Parameter(metavar="AGE|TIME")] = None,
    agent: Annotated[str | None, Parameter(metavar="NAME")] = None,
    json: bool = False,
    target: Target = EMBEDDED,
) -> None:
    """Judge stored calls by a draft's rules. It calls no model and no tool, and changes nothing.

    Parameters
    ----------
    draft
        A TOML file with `[[tool_rules]]`, which may be a whole config.
    since
        Only the calls of the last 30d, 12h, 15m or 2w, or since a time such as 2026-03-01. With no zone, it is local.
    agent
        Only the calls of this agent or workflow, with those of its sub-agents and steps.
    json
        Print one JSON object, which lists every call.
    """
    if agent == "":
        raise ConfigError("--agent cannot be empty")
    start = None if since is None else time_of(since)
    text = without_secrets(read_toml(draft))
    try:
        async with connect(target, read_only=True) as client:
            with progress_line() as tell:
                on_progress = partial(_tell_of, tell)
                report = await client.backtest_rules(text, since=start, agent=agent or "", on_progress=on_progress)
    except TurnwireError as error:
        if error.field != "draft_toml":
            raise
        problems = error.message.removeprefix("draft_toml: ").splitlines()
        raise ConfigError("\n".join(f"{draft}: {each}" for each in problems)) from None
    if not report.calls:
        note(
            "No stored call fits --since and --agent." if since or agent else "The tenant has no stored call.", "yellow"
        )
    if json:
        _show_json(report)
    else:
        _show_text(report, linker(target))


def time_of(since: str) -> datetime:
    try:
        if (age := duration_of(since)) is not None:
            return datetime.now(UTC) - age
        return datetime.fromisoformat(since).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ConfigError("write --since as an age (30d, 12h, 15m or 2w) or a time (2026-03-01T14:30)") from None


def without_secrets(config: dict[str, Any]) -> str:
    """As TOML, with every value blank but those of rules. The server still sees a misspelt heading."""
    return "\n".join(_pairs(config, in_rules=False))


def _pairs(table: dict[str, Any], *, in_rules: bool) -> Iterator[str]:
    for key, value in table.items():
        yield f"{_as_toml(key, True)} = {_as_toml(value, in_rules or key == 'tool_rules')}"


def _as_toml(value: object, in_rules: bool) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(_pairs(value, in_rules=in_rules))}}}"
    if isinstance(value, list):
        return f"[{', '.join(_as_toml(each, in_rules) for each in value)}]"
    if not in_rules:
        return '""'
    if isinstance(value, str | bool):
        return json_module.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    return str(value)


@contextmanager
def progress_line() -> Iterator[Callable[[str, bool], None]]:
    """Gives what to call with each line of progress, and whether that is the last."""
    due_at = 0.0
    shown = ""
    is_terminal = sys.stderr.isatty()

    def tell(line: str, is_last: bool) -> None:
        nonlocal due_at, shown
        if line != shown and (is_terminal or time.monotonic() >= due_at or is_last):
            if is_terminal:
                sys.stderr.write("\r")
            note(line, end="" if is_terminal else "\n")
            due_at, shown = time.monotonic() + PROGRESS_SECONDS, line

    try:
        yield tell
    finally:
        if is_terminal and due_at:
            note()


def _tell_of(tell: Callable[[str, bool], None], progress: pb.BacktestProgress) -> None:
    line = f"Read {progress.sessions_read:,} of {count(progress.sessions, 'session')}."
    tell(line, progress.sessions_read == progress.sessions)


def linker(target: Target) -> Link:
    """Only a config that names both the database and the HTTP port says where that database's console is."""
    from turnwire_server.config import DEFAULT_FILE

    file = target.config or DEFAULT_FILE
    config = read_toml(file) if not (target.server or target.db) and file.is_file() else {}
    if re.fullmatch(r"(localhost|127\.0\.0\.1|\[::1\]):[1-9][0-9]*", address := str(config.get("http_listen"))):
        return lambda run_id: f"http{'s' * ('tls' in config)}://{address}/console/runs/{run_id}"
    return lambda run_id: shlex.join(["turnwire", "runs", "show", run_id, *target.flags()])


def _show_text(report: pb.BacktestReport, link: Link) -> None:
    for rule in report.rules:
        _show_rule(rule, link)
    given = count(report.approvals_given, "approval")
    show(f"Of {given} given, the draft would have spared {report.approvals_spared:,}.", "bold")
    if report.approvals_spared:
        show("  That is with only the draft's own tiers: a tool that keeps a tier of its own still asks.", "dim")
    overruled = f"{count(len(report.let_through), 'call')} that an approver denied or edited"
    show(f"It would have let through {overruled}.", "red" if report.let_through else "bold")
    for each in report.let_through:
        decision = each.decision
        what = "denied" if decision.verdict == pb.VERDICT_DENIED else "edited"
        _show_call(
            each.call, link, with_reason(f"{what} by {decision.approver or decision.principal}", decision.reason)
        )
    if report.unblocked:
        show(f"With no other rules, it would pass {count(len(report.unblocked), 'call')} that a rule blocked.", "red")
    for call in report.unblocked:
        _show_call(call, link)


def _show_rule(rule: pb.RuleReport, link: Link) -> None:
    name = f"{one_line(rule.name)} ({rule.otherwise})"
    if not rule.judged:
        show(f"{name}: {rule.match!r} matched no call that was dispatched or asked about\n", "yellow")
        return
    show(f"{name}: {count(rule.judged, 'call')} judged, {len(rule.failed):,} failed", "bold")
    for pattern in rule.unmatched_patterns:
        show(f"  It reads the results of {pattern!r}, and there were none. Is that spelt right?", "yellow")
    places: defaultdict[str, list[int]] = defaultdict(list)
    for place, failure in enumerate(rule.failed):
        places[failure.error].append(place)
    for error in sorted(places):
        if error:
            show(f"  {len(places[error]):,} with no value, which may be the rule's own mistake: {error}", "yellow")
        for place in places[error][:MAX_SHOWN]:
            _show_call(rule.failed[place].call, link)
        if (more := len(places[error]) - MAX_SHOWN) > 0:
            show(f"    and {more:,} more, which --json lists", "dim")
    show()


def _show_call(call: pb.StoredCall, link: Link, remark: str = "") -> None:
    show(f"    {formatting.when(call.time)}  {call.call_id}  {one_line(f'{call.tool_name} {call.arguments_excerpt}')}")
    if remark:
        show(f"      {one_line(remark)}")
    show(f"      {link(call.run_id)}", "dim")


def _show_json(report: pb.BacktestReport) -> None:
    """A piece at a time, since the whole would take several times the report's memory."""
    show('{"rules": [', end="")
    for rule in report.rules:
        about = {name: getattr(rule, name) for name in ("name", "place", "match", "otherwise", "judged")}
        show(", " * bool(rule.index), end="")
        _show_object(about, "failed", (_named(each.call) | {"error": each.error} for each in rule.failed))
    totals = {name: getattr(report, name) for name in ("calls", "approvals_given", "approvals_spared")}
    totals["unblocked"] = list(map(_named, report.unblocked))
    _show_object(totals, "let_through", map(_overruled, report.let_through), opening="], ")
    show()


def _show_object(members: dict[str, Any], last: str, items: Iterable[dict[str, str]], opening: str = "{") -> None:
    show(f'{opening}{json_module.dumps(members)[1:-1]}, "{last}": [', end="")
    for place, item in enumerate(items):
        show(", " * bool(place) + json_module.dumps(item), end="")
    show("]}", end="")


def _named(call: pb.StoredCall) -> dict[str, str]:
    names = ("session_id", "call_id", "run_id", "tool_name")
    return {name: getattr(call, name) for name in names} | {"time": call.time.ToJsonString()}


def _overruled(each: pb.OverruledCall) -> dict[str, str]:
    decision = each.decision
    verdict = "denied" if decision.verdict == pb.VERDICT_DENIED else "edited"
    by = {"principal": decision.principal, "approver": decision.approver}
    return _named(each.call) | {"decision": verdict, "reason": decision.reason} | by
