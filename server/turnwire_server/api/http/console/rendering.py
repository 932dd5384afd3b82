"""Fills in the templates, and says how values are written there. Everything is escaped; nothing is marked as safe."""

import json
import re
from collections.abc import Mapping
from datetime import UTC
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from turnwire import v1 as pb
from turnwire_server.api.http.console import fields
from turnwire_server.session.waits import REPEAT_CAUSES, may_decide
from turnwire_server.util import costs, wording
from turnwire_server.util.approval_wording import SAID_SINCE, grounds, has_new_preview
from turnwire_server.util.wording import visible

if TYPE_CHECKING:
    from jinja2 import Environment

MAX_INDENT = 10
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s"{}\[\],:]+')
_TONES = {
    **dict.fromkeys(("completed", "ok", "approved", "done", "succeeded"), "good"),
    **dict.fromkeys(("queued", "ready", "running", "in flight"), "busy"),
    **dict.fromkeys(
        ("awaiting approval", "awaiting result", "awaiting retry", "awaiting the user", "waiting", "unknown"),
        "attention",
    ),
    "in doubt": "attention",
    **dict.fromkeys(("had no effect", "paused", "aborted", "skipped", "withdrawn", "scheduled"), "plain"),
    **dict.fromkeys(("dead letter, closed", "dead letter, retried"), "plain"),
}


class Status(NamedTuple):
    """A word or two on how something stands, and the colour to show them in."""

    text: str
    tone: str


def render(template: str, values: Mapping[str, object]) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"pb": pb, "word": wording.word, "count": wording.count, "status": status}
    environment.globals |= {"REPEAT_CAUSES": REPEAT_CAUSES, "SAID_SINCE": SAID_SINCE, "may_decide": may_decide}
    environment.filters |= {"settlements": wording.settlements, "still_unknown": wording.still_unknown}
    environment.filters |= {"qualifier": costs.qualifier, "grounds": grounds, "has_new_preview": has_new_preview}
    environment.filters |= {"argument_fields": fields.of_arguments, "form_fields": fields.of_form}
    for each in (dollars, duration, indented, iso_time, run_status, thousands, visible, wording.request_settings):
        environment.filters[each.__name__] = each
    return environment


def status(text: str) -> Status:
    return Status(text, _TONES.get(text, "bad"))


def run_status(run: pb.RunInfo) -> Status:
    return status("dead letter, retried" if run.retried_as_run_id else wording.run_state(run))


def thousands(number: int) -> str:
    return f"{number:,}"


def dollars(amount: str | Decimal) -> str:
    """Rounded for reading. A sum too small to show is not passed off as nothing."""
    exact = Decimal(amount or 0)
    if 0 < exact < Decimal("0.0001"):
        return "< $0.0001"
    return f"${exact:,.4f}" if 0 < exact < 1 else f"${exact:,.2f}"


def duration(milliseconds: int) -> str:
    return f"{milliseconds} ms" if milliseconds < 1000 else wording.duration(milliseconds)


def iso_time(time: Timestamp) -> str:
    return f"{time.ToDatetime(UTC):%Y-%m-%dT%H:%M:%SZ}"


def indented(text: str) -> str:
    """JSON with a line for each member. Only the spacing changes, so no number is rounded on its way to an approver."""
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return visible(text)
    pieces = []
    depth = 0
    for token in _JSON_TOKEN.findall(text):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        new_line = "\n" + "  " * min(depth, MAX_INDENT)
        if token in ("}", "]"):
            pieces.append(new_line)
        pieces.append(token + (new_line if token in ("{", "[", ",") else " " if token == ":" else ""))
    return visible("".join(pieces))
