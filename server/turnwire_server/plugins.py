"""Hooks from Python plugins. A plugin is any object or module with some of the functions in `HOOKS`."""

import asyncio
import inspect
import logging
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any

from turnwire_server.util.errors import ConfigError

HOOKS = (
    "on_session_start",
    "on_session_end",
    "on_run_end",
    "before_input",
    "transform_context",
    "convert_message",
    "before_model",
    "after_model",
    "before_tool",
    "after_tool",
)
MAX_HUNG_CALLS = 1000
"""Threads of plain functions that have outlived their call. At this many, further calls fail at once."""
logger = logging.getLogger(__name__)


class Block(Exception):
    """Raised by a hook to stop what it was asked about. The message is the reason."""


class Plugins:
    """Loads the config's plugins, and calls their hooks under a deadline."""

    def __init__(self, names: Sequence[str], timeout: float, folder: Path | None = None) -> None:
        if names and folder and str(folder) not in sys.path:
            sys.path.append(str(folder))  # Last, so that a file beside the config hides no installed module.
        self._timeout = timeout
        self._hung: set[Future[Any]] = set()
        plugins = [_load(name) for name in names]
        self.hooks: dict[str, list[Callable[..., Any]]] = {
            hook: [getattr(plugin, hook) for plugin in plugins if hasattr(plugin, hook)] for hook in HOOKS
        }

    async def gate(
        self,
        hook: Callable[..., Any],
        *arguments: object,
        returns: type | tuple[type, ...] = NoneType,
        is_private: bool = False,
    ) -> Any:
        """Call a hook that decides something. If it fails or is slow, the answer is no."""
        try:
            answer = await self._call(partial(hook, *arguments))
            if answer is not None and not isinstance(answer, returns):
                raise TypeError(f"it may not return a {type(answer).__name__}")
            return answer
        except Block:
            raise
        except Exception as error:
            raise failure_of(hook, error, is_private=is_private) from None

    async def observe(self, name: str, *arguments: object, **optional: object) -> None:
        """Calls the hooks that only watch. Each gets copies, and only those `optional` arguments that it declares."""
        for hook in self.hooks[name]:
            try:
                await self._call(_bind(hook, deepcopy(arguments), deepcopy(optional)))
            except Exception:
                logger.exception("the hook %s failed", name)

    async def _call(self, call: Callable[[], Any]) -> Any:
        try:
            async with asyncio.timeout(self._timeout):
                answer = call() if inspect.iscoroutinefunction(call) else await self._in_own_thread(call)
                return await answer if inspect.isawaitable(answer) else answer
        except (asyncio.CancelledError, SystemExit) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("a hook cannot cancel its caller or stop the server") from error

    async def _in_own_thread(self, call: Callable[[], Any]) -> Any:
        """A thread cannot be stopped, so one that hangs must hold no place in a pool, nor keep the process alive."""
        if len(self._hung) >= MAX_HUNG_CALLS:
            raise RuntimeError(f"{MAX_HUNG_CALLS} earlier calls of plugins have never returned")
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(call())
            except StopIteration as error:  # asyncio cannot pass this one on.
                outcome.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=copy_context().run, args=[run], name="turnwire-plugin", daemon=True).start()
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            self._hung.add(outcome)
            outcome.add_done_callback(self._hung.discard)


def _bind(hook: Callable[..., Any], arguments: Sequence[object], optional: dict[str, object]) -> Callable[[], Any]:
    """Binds a hook's arguments. It asks for an optional one by its name, or with one more required parameter."""
    parameters = list(inspect.signature(hook).parameters.values()) if optional else []
    further = [each for each in parameters[len(arguments) :] if each.kind is not each.VAR_KEYWORD]
    required = [each for each in further if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]
    by_position = dict(zip((each.name for each in required), optional.values(), strict=False))
    by_name = {each.name: optional[each.name] for each in further if each.name in optional.keys() - by_position.keys()}
    return partial(hook, *arguments, *by_position.values(), **by_name)


def failure_of(hook: Callable[..., Any], error: Exception, *, is_private: bool = False) -> Block:
    """The refusal that a failed hook counts as. The error's text may hold a secret, so only the log gets it.

    If what the hook was shown `is_private`, the log gets only where it failed.
    """
    name = getattr(hook, "__name__", "of a plugin")
    if is_private:
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("the hook %s failed with %s\n%s", name, type(error).__name__, frames)
    else:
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
