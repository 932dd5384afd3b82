"""Applies `redact` to what a tool gives, before any of it is stored or shown to a hook."""

from copy import copy
from functools import partial

from turnwire import v1 as pb
from turnwire_server.files import extraction
from turnwire_server.redaction.content import Redaction, is_small
from turnwire_server.redaction.limits import TooSlow
from turnwire_server.tools.results import coerce, mask_error, well_formed, withheld
from turnwire_server.util import long_work


async def redacted_output(output: pb.ToolOutput, redaction: Redaction) -> pb.ToolOutput:
    """The output, coerced. It is cut to size last, since a cut could leave most of a match."""
    kept = await long_work.run(partial(well_formed, output))
    await extraction.read_result(kept)
    try:
        small = not kept.details_json and is_small(kept.content)
        await redaction.run(partial(_redact_in_place, kept, redaction), is_small=small)
    except TooSlow as problem:
        return withheld(output, str(problem))
    return await long_work.run(partial(coerce, kept))


def _redact_in_place(output: pb.ToolOutput, redaction: Redaction) -> None:
    blocks = list(output.content)
    for block, new in zip(blocks, redaction.blocks(blocks, is_data=True), strict=True):
        if new is not block:
            block.CopyFrom(new)
    output.details_json = redaction.text(output.details_json, is_data=True)


async def redacted_result(result: pb.CallResult, redaction: Redaction) -> pb.CallResult:
    """A host's answer, for the log."""
    kept = copy(result)
    if redaction and result.HasField("output"):
        kept.output.CopyFrom(await redacted_output(result.output, redaction))
    await mask_error(kept.output)
    if why := result.outcome_unknown.reason:
        kept.outcome_unknown.reason = await redaction.remark(why)
    return kept
