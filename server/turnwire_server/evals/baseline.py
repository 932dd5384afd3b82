"""Reads an earlier report, and compares its pass rates with a new one's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from turnwire_server.util.errors import ConfigError
from turnwire_server.util.settings import validate


class _Entry(BaseModel):
    """What a comparison needs of one scenario in a saved report."""

    id: str
    pass_rate: float = Field(ge=0, le=1)


class _Saved(BaseModel):
    """What a comparison needs of a saved report."""

    scenarios: list[_Entry]


@dataclass
class Comparison:
    """How a report differs from its baseline. Each list holds scenario ids."""

    regressions: list[str]
    improvements: list[str]
    added: list[str]
    removed: list[str]


def load_baseline(path: Path | str) -> dict[str, float]:
    """The pass rates of a saved report, by scenario id."""
    where = f"{path}: this is not a report of `turnwire eval`"
    try:
        content = Path(path).read_bytes()
        document = json.loads(content)  # Given bytes, it also reads the UTF-16 that PowerShell's > writes.
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        cause = error if content.strip() else "it is empty, as it would be if the output were sent to it with >"
        raise ConfigError(f"{where}: {cause}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{where}: expected an object with `scenarios`")
    return {entry.id: entry.pass_rate for entry in validate(_Saved, document, where).scenarios}


def compare(before: Mapping[str, float], now: Mapping[str, float]) -> Comparison:
    """Compares two sets of pass rates, each by scenario id."""
    both = [name for name in now if name in before]
    return Comparison(
        regressions=[name for name in both if now[name] < before[name]],
        improvements=[name for name in both if now[name] > before[name]],
        added=[name for name in now if name not in before],
        removed=[name for name in before if name not in now],
    )
