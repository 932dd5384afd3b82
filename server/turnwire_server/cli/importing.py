"""Imports the user's own tools and hooks, which a command names as MODULE:NAME."""

import sys
from pkgutil import resolve_name
from typing import Any

from turnwire import Tool
from turnwire.tools import as_tool
from turnwire_server.util.errors import ConfigError


def import_object(reference: str, flag: str = "") -> Any:
    """The module may be in the current folder."""
    where = f"{flag} {reference}".strip()
    module, _, name = reference.partition(":")
    if not (module and name) or module.endswith(".py") or "/" in module:
        raise ConfigError(f"{where}: expected MODULE:NAME, such as shop:TOOLS for the name TOOLS in shop.py")
    if "" not in sys.path:
        sys.path.insert(0, "")
    try:
        return resolve_name(reference)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{where}: {type(error).__name__}: {error}") from None


def import_tools(reference: str, flag: str = "") -> list[Tool[..., object]]:
    """It names a tool, or a list of tools."""
    found = import_object(reference, flag)
    try:
        return [as_tool(each) for each in ([found] if callable(found) else found)]
    except TypeError as error:
        raise ConfigError(f"{flag} {reference}: expected a tool or a list of tools: {error}".strip()) from None
