"""Hooks from Python plugins. A plugin is any object or module with some of the functions in `HOOKS`."""

import asyncio
import inspect
import logging
import pkgutil
from collections.abc import Callable, Sequence
from copy import deepcopy
from types import NoneType
from typing import Any

from turnwire_server.errors import ConfigError

HOOKS = (
    "on_session_start",
    "on_session_end",
    "on_run_end",
    "transform_context",
    "convert_message",
    "before_model",
    "after_model",
    "before_tool",
    "after_tool",
)
logger = logging.getLogger(__name__)


class Block(Exception):
    """Raised by a hook to stop what it was asked about. The message is the reason."""


class Plugins:
    def __init__(self, names: Sequence[str], timeout: float) -> None:
        self._timeout = timeout
        plugins = [_load(name) for name in names]
        self.hooks: dict[str, list[Callable[..., Any]]] = {
            hook: [getattr(plugin, hook) for plugin in plugins if hasattr(plugin, hook)] for hook in HOOKS
        }

    async def gate(self, hook: Callable[..., Any], *arguments: object, returns: type = NoneType) -> Any:
        """Call a hook that decides something. If it fails or is slow, the answer is no."""
        try:
            answer = await self._call(hook, arguments)
            if answer is not None and not isinstance(answer, returns):
                raise TypeError(f"it returned a {type(answer).__name__}, not a {returns.__name__}")
            return answer
        except Block:
            raise
        except Exception as error:
            raise failure_of(hook, error) from None

    async def observe(self, name: str, *arguments: object) -> None:
        """Each hook gets copies, so that it can change nothing."""
        for hook in self.hooks[name]:
            try:
                await self._call(hook, deepcopy(arguments))
            except Exception:
                logger.exception("the hook %s failed", name)

    async def _call(self, hook: Callable[..., Any], arguments: Sequence[object]) -> Any:
        try:
            async with asyncio.timeout(self._timeout):
                is_async = inspect.iscoroutinefunction(hook)
                answer = hook(*arguments) if is_async else await asyncio.to_thread(hook, *arguments)
                return await answer if inspect.isawaitable(answer) else answer
        except (asyncio.CancelledError, SystemExit) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("a hook cannot cancel its caller or stop the server") from error


def failure_of(hook: Callable[..., Any], error: Exception) -> Block:
    """The error's own text may hold a secret, so only the server's log gets it."""
    name = getattr(hook, "__name__", "of a plugin")
    logger.error("the hook %s failed", name, exc_info=error)
    return Block(f"the hook {name} failed ({type(error).__name__})")


def _load(name: str) -> object:
    try:
        plugin = pkgutil.resolve_name(name)
        plugin = plugin() if inspect.isclass(plugin) else plugin
    except Exception as error:
        raise ConfigError(f"plugins: cannot load {name!r}: {type(error).__name__}: {error}") from None
    if not any(hasattr(plugin, hook) for hook in HOOKS):
        raise ConfigError(f"plugins: {name!r} has none of the hooks {', '.join(HOOKS)}")
    return plugin
