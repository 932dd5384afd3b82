"""Lists what healing can take out of a refused request without losing any text: reasoning, files, options."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence

from turnwire import v1 as pb
from turnwire_server.models.fitting.fitter import SMALL_IMAGE_SIDE, RequestFitter, files_in
from turnwire_server.models.interface import ModelRequest, Turn
from turnwire_server.models.routing.model import Model
from turnwire_server.session import documents
from turnwire_server.session.record_pb2 import Reduction, Workaround

FOR_GOOD = 2**63 - 1
"""As a sequence, it covers all that the session will ever hold."""
MAX_AVAILABLE = 9
"""How many `_candidates` can give."""


async def available(model: Model, request: ModelRequest, kept: Reduction) -> list[Workaround]:
    """The reductions that would change what is sent, beyond those already `kept`. The mildest is first."""

    async def digest(workaround: Workaround) -> bytes:
        reduction = combined([Workaround(reduction=kept), workaround]).reduction
        fitted = await RequestFitter(model.name, model.profile, reduction).fit(request)
        return await asyncio.to_thread(model.digest, fitted)

    seen = {await digest(Workaround())}
    useful = []
    for reduction, description in _candidates(model, request.turns, kept):
        workaround = Workaround(reduction=reduction, descriptions=[description])
        if (sent := await digest(workaround)) not in seen:
            seen.add(sent)
            useful.append(workaround)
    return useful


def combined(parts: Iterable[Workaround]) -> Workaround:
    whole = Workaround()
    for part in parts:
        whole.MergeFrom(part)
    return whole


def _candidates(model: Model, turns: Sequence[Turn], kept: Reduction) -> Iterator[tuple[Reduction, str]]:
    now = max(1, *(turn.sequence for turn in turns))
    replies_since = sum(turn.issuer == model.name and turn.sequence > kept.reasoning_through for turn in turns)
    # Refused again at the very next reply, it is no old reasoning that this server minds, but any.
    through = FOR_GOOD if kept.reasoning_through and replies_since <= 1 else now
    yield Reduction(reasoning_through=through), "its earlier reasoning was left out"
    # OpenAI refuses summaries to an organisation that it has not verified.
    yield Reduction(hides_reasoning=True), "no summary of its reasoning was asked for"

    if with_pdfs := _turns_with(turns, documents.is_pdf, kept.pdfs_through):
        takes_them = model.profile.takes_pdfs is True or _answered(model, turns, with_pdfs[0])
        yield Reduction(pdfs_through=now if takes_them else FOR_GOOD), "PDFs were sent as their text"

    if with_images := _turns_with(turns, _is_image, kept.images_through):
        yield Reduction(only_readable_images=True), "broken images were replaced by notes"
        if len(with_images) > 1 and with_images[-2].sequence:
            yield Reduction(images_through=with_images[-2].sequence), "older images were replaced by notes"
        yield Reduction(small_images=True), f"images were shrunk to {SMALL_IMAGE_SIDE} pixels"
        takes_them = model.profile.takes_images is True or _answered(model, turns, with_images[0])
        yield Reduction(images_through=now if takes_them else FOR_GOOD), "images were replaced by notes"

    yield Reduction(basic_schemas=True), "schemas were simplified"
    yield Reduction(unmarked_prefix=True), "the cache breakpoint was left out"


def _turns_with(turns: Sequence[Turn], is_wanted: Callable[[pb.Block], bool], left_out_through: int) -> list[Turn]:
    later = (turn for turn in turns if not left_out_through or turn.sequence > left_out_through)
    return [turn for turn in later if any(map(is_wanted, files_in(turn.blocks)))]


def _is_image(block: pb.Block) -> bool:
    return block.HasField("image")


def _answered(model: Model, turns: Sequence[Turn], asked: Turn) -> bool:
    """Whether the model has replied since this turn, which shows that it takes what the turn holds."""
    return any(turn.issuer == model.name for turn in turns[turns.index(asked) :])
