"""Skills: SKILL.md folders in the Agent Skills convention, the router that picks them, and the tools they lock."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from turnwire_server.context.tokens import clip, estimate_text
from turnwire_server.errors import ConfigError
from turnwire_server.settings import read_text, validate

MAX_FILE_BYTES = 256 * 1024
MAX_ROUTED_LENGTH = 100_000
"""Keywords are looked for in the start and the end of a longer input."""
MAX_ROUTED = 5
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)


def _split_commas(value: object) -> object:
    return [part for part in value.split(",") if part.strip()] if isinstance(value, str) else value


_Words = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_split_commas)]


class Skill(BaseModel):
    """One SKILL.md: its instructions, the hints that route to it, and the tools that it locks."""

    # Skills are shared between programs, so keys that mean nothing here are no mistake.
    model_config = ConfigDict(extra="ignore", frozen=True, str_strip_whitespace=True)

    name: str = Field(pattern=r"^\w[\w .-]*$", max_length=64)
    description: str = Field(min_length=1, max_length=2048)
    body: str = ""
    tools: tuple[str, ...] = Field((), alias="allowed-tools")
    keywords: _Words = ()
    negative_keywords: _Words = Field((), alias="negative-keywords")
    stages: _Words = ()
    categories: _Words = ()
    co_activates: _Words = Field((), alias="co-activates")

    @field_validator("tools", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        return re.findall(r"[^\s,(]+(?:\([^()]*\))?", value) if isinstance(value, str) else value


def load_skills(folders: Sequence[str]) -> tuple[dict[str, Skill], list[str]]:
    """The skills by name, and the problems. Each folder is a skill, or holds one in each subfolder."""
    skills: dict[str, Skill] = {}
    sources: dict[str, Path] = {}
    problems = []
    for folder in map(Path, folders):
        try:
            candidates = [folder] if (folder / "SKILL.md").exists() else sorted(folder.iterdir())
        except OSError as error:
            problems.append(f"{folder}: {error.strerror}")
            continue
        for path in (candidate / "SKILL.md" for candidate in candidates):
            try:
                skill = _read(path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                problems.append(f"{path}: {error.strerror}")
            except ConfigError as error:
                problems.append(str(error))
            else:
                if sources.setdefault(skill.name, path) == path:
                    skills[skill.name] = skill
                else:
                    problems.append(f"{path}: the name {skill.name!r} is taken by {sources[skill.name]}")
    return dict(sorted(skills.items())), problems


def _read(path: Path) -> Skill:
    if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
        raise ConfigError(f"{path}: a skill must be a plain file of at most {MAX_FILE_BYTES // 1024} KiB")
    text = read_text(path)
    if not (parts := _FRONT_MATTER.match(text)):
        raise ConfigError(f"{path}: it must begin with YAML front matter between two lines of ---")
    try:
        # This loader makes only strings, lists and mappings, so keywords such as `no` and `404` stay words.
        fields = yaml.load("\n" * text.count("\n", 0, parts.start(1)) + parts[1], yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: the front matter is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path}: the front matter is not valid YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(fields, dict):
        raise ConfigError(f"{path}: the front matter must hold keys, such as name and description")
    hints = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    return validate(Skill, {**hints, "name": path.parent.name, **fields, "body": parts[2]}, str(path))


def route(skills: Mapping[str, Skill], text: str, signals: Mapping[str, str]) -> list[str]:
    """The best few skills that score at all, best first."""
    half = MAX_ROUTED_LENGTH // 2
    text = _fold(text if len(text) <= MAX_ROUTED_LENGTH else f"{text[:half]} {text[-half:]}")
    stage = _fold(signals.get("stage", ""))
    category = _fold(signals.get("category", ""))
    scores = {
        name: min(60, 30 * sum(_mentions(text, word) for word in skill.keywords))
        + 20 * (stage in map(_fold, skill.stages))
        + 15 * (category in map(_fold, skill.categories))
        for name, skill in skills.items()
        if not any(_mentions(text, word) for word in skill.negative_keywords)
    }
    partners = {partner for name in scores if scores[name] for partner in skills[name].co_activates}
    for name in partners & scores.keys():
        scores[name] += 10
    return sorted((name for name in scores if scores[name]), key=lambda name: (-scores[name], name))[:MAX_ROUTED]


def _fold(text: str) -> str:
    """Text in the form in which it is compared: lower case, composed, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text.casefold()).split())


def _mentions(text: str, keyword: str) -> bool:
    """Whether folded text holds a keyword.

    An ASCII keyword must be a whole word. Korean attaches particles and Chinese has no spaces, so others match
    anywhere.
    """
    keyword = _fold(keyword)
    if keyword not in text or not keyword.isascii():
        return keyword in text
    return re.search(rf"(?<![a-z0-9]){re.escape(keyword)}(?:e?s)?(?![a-z0-9])", text) is not None


def claiming(skills: Mapping[str, Skill], tool: str) -> list[str]:
    """The skills that lock a tool. None can lock `activate_skill`, which unlocks the others."""
    if tool == "activate_skill":
        return []
    return [name for name, skill in skills.items() if any(fnmatchcase(tool, claim) for claim in skill.tools)]


@lru_cache(maxsize=64)
def instructions(active: tuple[Skill, ...], tokens: int) -> Mapping[str, str]:
    """The active skills' instructions, by name. If they do not all fit in `tokens`, the longest are cut.

    It is cached because every step asks, and counting is slow.
    """
    fitted: dict[str, str] = {}
    for skill in sorted(active, key=lambda skill: estimate_text(skill.body)):
        fitted[skill.name] = clip(skill.body, tokens // (len(active) - len(fitted)))
        tokens -= estimate_text(fitted[skill.name])
    return fitted
