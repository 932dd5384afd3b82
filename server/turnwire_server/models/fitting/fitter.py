"""Fits each request to its model: its images and documents, schemas, call ids, level of reasoning and output cap.

The log keeps the originals. What becomes of a turn depends only on it and on those before it, so the prefix that a
provider has cached stays the same from step to step.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, get_args

import orjson

from turnwire import v1 as pb
from turnwire_server.models.adapters.stream_parser import is_object
from turnwire_server.models.fitting.call_ids import RenamedCalls
from turnwire_server.models.fitting.images import ImageLimits, fit_image
from turnwire_server.models.interface import ModelRequest, ToolSpec, Turn
from turnwire_server.models.profiles import Effort, ModelProfile
from turnwire_server.schemas.dialects import Dialect, adapted
from turnwire_server.session import documents
from turnwire_server.session.record_pb2 import Reduction

SMALL_IMAGE_SIDE = 1024
SMALL_IMAGE_BYTES = 600_000
_EFFORTS: tuple[str, ...] = get_args(Effort)
_NOT_TAKEN = "this model does not take it"
_ORDINARY_ID = re.compile(r"[\w-]{1,40}", re.ASCII)


class _File(NamedTuple):
    """An image or a PDF that the request still holds."""

    turn: int
    size_bytes: int
    is_image: bool


class RequestFitter:
    """Fits one run's requests to one model, by its profile and by what the session has learnt that it refuses."""

    def __init__(self, name: str, profile: ModelProfile, reduction: Reduction) -> None:
        self._name = name
        self._profile = profile
        self.reduction = reduction
        self._dialect: Dialect = "basic" if reduction.basic_schemas else profile.schema_dialect
        self._image_limits = _image_limits(profile, reduction)
        self.warnings: list[str] = []
        """What the caller should hear of the latest request. Earlier turns were warned of when they were new."""
        self._warned_of: set[str] = set()
        self._start_over()

    async def fit(self, request: ModelRequest) -> ModelRequest:
        self._keep_shared_turns(request.turns)
        while self._newly_renamed:
            self._newly_renamed.pop().drop_copies()
        self.warnings = []
        for turn in request.turns[len(self._given) :]:
            self.warnings = []
            await self._add(turn)
        output_schema = None if self._dialect == "basic" else request.output_schema_json
        effort = self._effort(request.reasoning_effort)
        return replace(
            request,
            turns=list(self._fitted),
            tools=_tools(request.tools, self._dialect),
            reasoning_effort=self._effort_with_tools(effort) if request.tools else effort,
            max_output_tokens=self._output_cap(request.max_output_tokens),
            shows_reasoning=request.shows_reasoning and not self.reduction.hides_reasoning,
            marks_prefix=not self.reduction.unmarked_prefix,
            output_schema_json=output_schema and adapted(output_schema, "standard"),
        )

    def _start_over(self) -> None:
        self._given: list[Turn] = []
        self._fitted: list[Turn] = []
        self._files: list[_File] = []
        self._issued_ids: dict[str, str] = {}
        """By the id in the log."""
        self._used_ids: set[str] = set()
        self._newly_renamed: list[RenamedCalls] = []

    def _keep_shared_turns(self, turns: Sequence[Turn]) -> None:
        """A history grows, and its last turn may gain a message. After any other change all is fitted again."""
        last = len(self._given) - 1
        if last < 0 or list(turns[:last]) != self._given[:last]:
            self._start_over()
        elif self._given[last] not in turns[last : last + 1]:
            del self._given[last], self._fitted[last]
            self._files = [file for file in self._files if file.turn < last]

    async def _add(self, turn: Turn) -> None:
        if turn.role == "assistant":
            self._given.append(turn)
            self._fitted.append(self._assistant_turn(turn))
            return
        blocks = await self._user_blocks(turn.blocks, turn.sequence)
        self._given.append(turn)
        renamed = self._with_issued_ids(blocks)
        self._fitted.append(turn if renamed is turn.blocks else Turn("user", renamed))
        index = len(self._fitted) - 1
        if files := [_File(index, file.ByteSize(), file.HasField("image")) for file in files_in(blocks)]:
            self._files += files
            self._leave_out_oldest_files()

    def _assistant_turn(self, turn: Turn) -> Turn:
        if turn.issuer != self._name:
            return turn
        keeps_reasoning = not _covers(self.reduction.reasoning_through, turn.sequence)
        for block in turn.blocks:
            self._note_issued_id(block, keeps_reasoning)
        blocks = self._with_issued_ids(turn.blocks)
        if keeps_reasoning and blocks is turn.blocks:
            return turn
        # With no issuer, nothing that the provider gave with the turn goes back.
        return Turn("assistant", blocks, turn.issuer if keeps_reasoning else "")

    def _note_issued_id(self, block: pb.Block, even_if_odd: bool) -> None:
        """Some models go silent unless their calls have the ids that they gave. A repeated id cannot go back."""
        if '"issued_id"' not in (replay := block.replay_json):
            return
        issued = is_object(replay) and orjson.loads(replay).get("issued_id")
        if isinstance(issued, str) and issued not in self._used_ids and (even_if_odd or _ORDINARY_ID.fullmatch(issued)):
            self._used_ids.add(issued)
            self._issued_ids[block.tool_call.call_id] = issued

    def _with_issued_ids(self, blocks: Sequence[pb.Block]) -> Sequence[pb.Block]:
        if not self._issued_ids:
            return blocks
        ids = [self._issued_ids.get(block.tool_call.call_id or block.tool_result.call_id) for block in blocks]
        if not any(ids):
            return blocks
        self._newly_renamed.append(renamed := RenamedCalls(blocks, ids))
        return renamed

    async def _user_blocks(self, blocks: Sequence[pb.Block], sequence: int) -> Sequence[pb.Block]:
        """The very same sequence, if all of it fits."""
        given = list(blocks)
        fitted: list[pb.Block] = []
        for block in given:
            match block.WhichOneof("kind"):
                case "image":
                    fitted += await self._image(block, sequence)
                case "document":
                    fitted.append(block if self._takes_file(block, sequence) else self._left_out(block, _NOT_TAKEN))
                case "tool_result":
                    fitted.append(await self._result(block, sequence))
                case _:
                    fitted.append(block)
        return blocks if fitted == given else fitted

    async def _result(self, block: pb.Block, sequence: int) -> pb.Block:
        result = block.tool_result
        given = list(result.content)
        content = await self._user_blocks(given, sequence)
        return block if content is given else _with_content(result, content)

    async def _image(self, block: pb.Block, sequence: int) -> list[pb.Block]:
        if not self._profile.takes_images or _covers(self.reduction.images_through, sequence):
            return [self._left_out(block, _NOT_TAKEN)]
        fitted = await fit_image(block.image, self._image_limits)
        if fitted.left_out:
            return [self._left_out(block, fitted.left_out)]
        if fitted.replacement is None:
            return [block]
        if not fitted.shrunk:
            return [pb.Block(image=fitted.replacement)]
        self.warnings.append(f"an image was shrunk {fitted.shrunk} for {self._name}")
        return [pb.Block(text=f"[The next image was shrunk {fitted.shrunk}.]"), pb.Block(image=fitted.replacement)]

    def _takes_file(self, block: pb.Block, sequence: int) -> bool:
        """Whether a document can go as a file, and not as its text."""
        profile = self._profile
        if not documents.is_pdf(block) or not profile.takes_pdfs or _covers(self.reduction.pdfs_through, sequence):
            return False
        return block.document.page_count <= profile.max_pdf_pages and block.ByteSize() <= profile.max_pdf_bytes

    def _left_out(self, block: pb.Block, reason: str) -> pb.Block:
        """What stands in for a file. A document still goes as its text, so only an image is warned of."""
        if block.HasField("document"):
            return pb.Block(text=documents.as_text(block.document))
        self.warnings.append(f"an image was left out for {self._name}: {reason}")
        return pb.Block(text=f"[An image is left out here, because {reason}.]")

    def _leave_out_oldest_files(self) -> None:
        """Past a limit, go down to half of it. Leaving out one at every step would spoil the cache at every step."""
        images = sum(file.is_image for file in self._files)
        size = sum(file.size_bytes for file in self._files)
        if self._is_within_limits(images, size):
            return
        excess: Counter[int] = Counter()
        for file in self._files:
            is_newest = file.turn == len(self._fitted) - 1
            if self._is_within_limits(images, size, share=1 if is_newest else 0.5):
                break
            excess[file.turn] += 1
            images -= file.is_image
            size -= file.size_bytes
        del self._files[: excess.total()]
        for turn, count in excess.items():
            self._fitted[turn] = Turn("user", self._without_first_files(self._fitted[turn].blocks, count))

    def _is_within_limits(self, images: int, size_bytes: int, share: float = 1) -> bool:
        return images <= self._profile.max_images * share and size_bytes <= self._profile.max_media_bytes * share

    def _without_first_files(self, blocks: Sequence[pb.Block], count: int) -> list[pb.Block]:
        left = iter(range(count))
        reason = "the request holds more than this model takes"
        return _map_files(blocks, lambda file: file if next(left, None) is None else self._left_out(file, reason))

    def _effort(self, asked: str | None) -> str | None:
        levels = self._profile.efforts
        if asked is None or levels is None or asked in levels or (levels and asked not in _EFFORTS):
            return asked
        nearest = min(levels, key=lambda level: _distance(asked, level), default=None)
        if nearest or asked != "none":
            instead = f"{nearest!r} is used" if nearest else "it is left out"
            self._warn_once(f"{self._name} does not take the reasoning_effort {asked!r}, so {instead}")
        return nearest

    def _effort_with_tools(self, effort: str | None) -> str | None:
        profile = self._profile
        allowed = profile.effort_with_tools
        if allowed == "any" or effort == "none":
            return effort
        if effort is None and (allowed == "default" or not profile.reasons_by_default):
            return None
        if allowed == "default":
            effort, outcome = None, "its default effort is used"
        elif "none" in (profile.efforts or ()):
            effort, outcome = "none", "its reasoning is turned off"
        else:
            outcome = "the request may be refused"
        problem = f"{self._name} restricts reasoning with tools on Chat Completions, so {outcome}"
        self._warn_once(f'{problem}; set api = "openai-responses" for its provider')
        return effort

    def _output_cap(self, asked: int | None) -> int | None:
        limit = self._profile.output_limit
        if asked is None or limit is None or asked <= limit:
            return asked
        self._warn_once(f"{self._name} writes at most {limit:,} tokens, so max_output_tokens is lowered to that")
        return limit

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned_of:
            self._warned_of.add(warning)
            self.warnings.append(warning)


def files_in(blocks: Sequence[pb.Block]) -> Iterator[pb.Block]:
    """The images and documents, those inside tools' results included."""
    for block in blocks:
        kind = block.WhichOneof("kind")
        if kind in ("image", "document"):
            yield block
        elif kind == "tool_result":
            yield from files_in(block.tool_result.content)


def _map_files(blocks: Sequence[pb.Block], change: Callable[[pb.Block], pb.Block]) -> list[pb.Block]:
    changed = []
    for block in blocks:
        if block.HasField("tool_result"):
            result = block.tool_result
            changed.append(_with_content(result, _map_files(result.content, change)))
        else:
            changed.append(change(block) if block.WhichOneof("kind") in ("image", "document") else block)
    return changed


def _with_content(result: pb.ToolResult, content: Sequence[pb.Block]) -> pb.Block:
    changed = pb.ToolResult(call_id=result.call_id, tool_name=result.tool_name, status=result.status, content=content)
    changed.repeat_of_call_id = result.repeat_of_call_id
    return pb.Block(tool_result=changed)


def _covers(through: int, sequence: int) -> bool:
    return through > 0 and sequence <= through


def _distance(asked: str, level: str) -> tuple[bool, int]:
    """Whoever asks for any reasoning is given any other level sooner than none."""
    return level == "none", abs(_EFFORTS.index(asked) - _EFFORTS.index(level))


def _image_limits(profile: ModelProfile, reduction: Reduction) -> ImageLimits:
    size_bytes = min(profile.max_image_bytes, profile.max_media_bytes)
    if reduction.small_images:
        side = min(profile.max_image_side, SMALL_IMAGE_SIDE)
        return ImageLimits(side, min(size_bytes, SMALL_IMAGE_BYTES), ("image/png", "image/jpeg"), must_decode=True)
    return ImageLimits(profile.max_image_side, size_bytes, profile.image_types, reduction.only_readable_images)


@lru_cache(maxsize=64)
def _tools(tools: tuple[ToolSpec, ...], dialect: Dialect) -> tuple[ToolSpec, ...]:
    return tuple(replace(tool, schema_json=adapted(tool.schema_json, dialect)) for tool in tools)
