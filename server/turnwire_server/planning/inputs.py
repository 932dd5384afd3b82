"""What is done to a user's input before it is logged, whether it starts a run, steers one or follows one up."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.context import referenced_files, references, scanner
from turnwire_server.context.tokens import estimate_blocks
from turnwire_server.models.routing.catalog import Models
from turnwire_server.policy.caller import Caller
from turnwire_server.redaction.content import Redaction
from turnwire_server.redaction.limits import TooSlow
from turnwire_server.session.content import text_of
from turnwire_server.session.documents import documents_in, text_of_documents
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.util import long_work
from turnwire_server.util.errors import over_limit

SMALL_INPUT = 2000
"""Input of up to this many characters is quicker to handle on the event loop than in a thread."""


class Input(NamedTuple):
    """Input as it will be logged."""

    content: Sequence[pb.Block]
    warnings: Sequence[str] = ()
    blocked: str = ""
    """Why the input scanner stops it."""


def authored_by(caller: Caller) -> str | None:
    """The `authored` of a caller's input. An end user's text names no file of the server's."""
    return None if caller.end_user is None else ""


async def examine(plan: Plan, models: Models, content: Sequence[pb.Block], authored: str | None) -> Input:
    """Attaches the files that the input names, and scans it, as the plan of the run that gets it says.

    `authored` is the part of the input that may name files, if the rest is only data.
    """
    text = text_of(content, "\n")
    room = models.resolve(plan.agent.model).context_window // 2 if plan.workspace else 0
    authored = text if authored is None else authored
    names_files = plan.workspace and "@file:" in authored
    loaded = await referenced_files.load(authored, Path(plan.workspace), room) if names_files else {}
    work = partial(_examine, plan, content, text, authored, room, loaded)
    if not (plan.redact and room):
        return await long_work.run(work, on_thread=bool(room) or len(text) > SMALL_INPUT or any(documents_in(content)))
    try:
        return await Redaction(plan.redact).run(work)
    except TooSlow as problem:
        raise over_limit(f"a file that the input names: {problem}", "input") from None


def _examine(
    plan: Plan, content: Sequence[pb.Block], text: str, authored: str, room: int, loaded: references.Loaded
) -> Input:
    images = [file for file in loaded.values() if isinstance(file, pb.Block) and file.HasField("image")]
    room -= estimate_blocks(images)
    workspace = Path(plan.workspace) if plan.workspace else None
    attached, warnings = references.expand(authored, workspace, room, loaded, Redaction(plan.redact).text)
    if plan.scan_input != "off" and (findings := scanner.scan(f"{text}\n{text_of_documents(content)}")):
        finding = f"the input scanner found: {'; '.join(findings)}"
        if plan.scan_input == "block":
            return Input([], warnings, finding)
        warnings.append(finding)
    return Input([*content, pb.Block(text=attached), *images] if attached else content, warnings)
