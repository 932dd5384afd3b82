"""The system prompt: what stays the same for a whole run, as named blocks. See notes.py for what changes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from turnwire_server.schemas.openapi import as_json_schema
from turnwire_server.session.record_pb2 import PromptBlock
from turnwire_server.skills.library import Skill
from turnwire_server.util.folders import Unreadable, read_inside

WORKSPACE_FILES = ("SOUL.md", "MEMORY.md", "HEARTBEAT.md")
MAX_FILE_CHARACTERS = 20_000
_STABLE = ("identity", "skills", "mcp")


def build_prompt(
    *,
    instructions: str,
    output_schema_json: str,
    skills: Mapping[str, Skill],
    mcp_instructions: Mapping[str, str],
    workspace: Path | None,
    memory: str,
) -> tuple[list[PromptBlock], list[str]]:
    """The blocks that have something to say, and the problems met in making them."""
    markdown, problems = _workspace_markdown(workspace) if workspace else ("", [])
    from_servers = [from_server(name, text, problems) for name, text in mcp_instructions.items()]
    listed = [skill for _, skill in sorted(skills.items()) if not skill.hidden_from_model]
    catalogue = "\n".join(f"- {skill.name}: {' '.join(skill.description.split())}" for skill in listed)
    output_schema = as_json_schema(output_schema_json)
    blocks = {
        "identity": instructions.strip() or "You are a helpful assistant.",
        "skills": _headed("Skills. You are given a skill's instructions once it is active:", catalogue),
        "mcp": "\n\n".join(from_servers),
        "output": _headed("Your final answer must be only JSON that satisfies this JSON Schema:", output_schema),
        "workspace": markdown,
        "memory": _headed("What you remembered about this user when the session began:", memory),
    }
    return [PromptBlock(name=name, text=text) for name, text in blocks.items() if text], problems


def from_server(name: str, instructions: str, problems: list[str]) -> str:
    text = _cut(instructions, f"MCP server {name!r}: instructions", problems)
    return _headed(f"From the MCP server {name}, about its tools:", text)


def system_blocks(prompt: Sequence[PromptBlock]) -> list[str]:
    """The prefix that all of an agent's runs share, and then the rest, if there is any."""
    stable = "\n\n".join(block.text for block in prompt if block.name in _STABLE)
    rest = "\n\n".join(block.text for block in prompt if block.name not in _STABLE)
    return [text for text in (stable, rest) if text]


def _headed(heading: str, text: str) -> str:
    return text and f"{heading}\n{text}"


def _cut(text: str, source: str, problems: list[str]) -> str:
    if len(text) > MAX_FILE_CHARACTERS:
        problems.append(f"{source}: only the first {MAX_FILE_CHARACTERS:,} characters are used")
    return text[:MAX_FILE_CHARACTERS].strip()


def _workspace_markdown(workspace: Path) -> tuple[str, list[str]]:
    if not os.path.isdir(workspace):
        return "", [f"{workspace}: the workspace is not a folder"]
    sections = []
    problems = []
    for name in (name for name in WORKSPACE_FILES if os.path.lexists(workspace / name)):
        try:
            text = read_inside(workspace, name, MAX_FILE_CHARACTERS + 1)
        except Unreadable as error:
            problems.append(f"{workspace / name}: {error}")
            continue
        sections.append(_headed(f"From {name}:", _cut(text, str(workspace / name), problems)))
    return "\n\n".join(filter(None, sections)), problems
