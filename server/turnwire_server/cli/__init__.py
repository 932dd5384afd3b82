"""The command line, a client of the service. A command's module is imported only when it is used."""

import atexit
import gc
import os
import sys
from typing import NoReturn

from cyclopts import App, CycloptsError, Group, Parameter

from turnwire_server.cli.terminal import Exit, complain

AGENTS = Group("Agents", sort_key=0)
OPERATIONS = Group("Operations", sort_key=1)
ABOUT = Group("About", sort_key=2)
COMMANDS = (
    ("demo", "demo:demo", AGENTS, "See a whole run in a few seconds, with no key and no set-up."),
    ("init", "init:init", AGENTS, "Write a small working project to start from."),
    ("run", "run:run", AGENTS, "Run an agent on one prompt."),
    ("chat", "chat:chat", AGENTS, "Talk with an agent, and steer it while it works."),
    ("agents", "agents:app", AGENTS, "List agents, and store, show, publish and archive your own."),
    ("workflows", "workflows:app", AGENTS, "List, check and start workflows, and emit their events."),
    ("eval", "eval:app", AGENTS, "Measure an agent on a file of scenarios."),
    ("serve", "serve:serve", OPERATIONS, "Start the server."),
    ("host", "host:host", OPERATIONS, "Serve Python tools to a running server."),
    ("doctor", "doctor:doctor", OPERATIONS, "Check the config, the database, MCP servers and models."),
    ("sessions", "sessions:app", OPERATIONS, "List, show, search, export, fork, compact and delete sessions."),
    ("runs", "runs:app", OPERATIONS, "List, show, rate, retry, dismiss and abort runs."),
    ("approvals", "approvals:app", OPERATIONS, "List, approve and deny the calls that wait for a person."),
    ("activity", "activity:activity", OPERATIONS, "List or follow the runs that end, and the calls that wait."),
    ("webhooks", "webhooks:webhooks", OPERATIONS, "List the webhooks, and how far behind each is."),
    ("calls", "calls:app", OPERATIONS, "List and resolve the calls that wait or have an unknown outcome."),
    ("effects", "effects:effects", OPERATIONS, "List the calls that changed something, or may have."),
    ("usage", "usage:usage", OPERATIONS, "Show what model calls used and cost, by day, model, agent or user."),
    ("health", "health:health", OPERATIONS, "List a running server's hosts and their toolsets, and what is amiss."),
    ("audit", "audit:audit", OPERATIONS, "List the decisions of gates, approvers and operators."),
    ("rules", "rules:app", OPERATIONS, "Try a draft's rules on the calls that are stored."),
    ("rehearse", "rehearse:rehearse", OPERATIONS, "See how stored runs would have gone under another agent version."),
    ("kill-switch", "kill_switch:app", OPERATIONS, "Block calls of tools, or release the block."),
    ("users", "users:app", OPERATIONS, "Export or erase a user's data, and set their credentials."),
    ("backup", "database:backup", OPERATIONS, "Copy the database to a file, while it is in use."),
    ("migrate", "database:migrate", OPERATIONS, "Bring the database up to this release's format."),
    ("hold", "database:hold_app", OPERATIONS, "Hold every run, as after a restore, or let them go on."),
    ("mcp", "mcp:app", OPERATIONS, "Sign in to MCP servers that use OAuth, and out again."),
    ("copy-db", "database:copy_db", OPERATIONS, "Copy a SQLite database into an empty PostgreSQL one."),
    ("conformance", "conformance:conformance", OPERATIONS, "Check that an SDK keeps the rules when things break."),
)


def _version() -> str:
    from importlib.metadata import version

    return f"turnwire {version('turnwire')}"


app = App(
    name="turnwire",
    help="A durable LLM agent loop as a gRPC service.",
    version=_version,
    default_parameter=Parameter(negative=()),
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
)
app["--help"].group = app["--version"].group = ABOUT
for position, (name, target, group, summary) in enumerate(COMMANDS):
    app.command(f"{__name__}.{target}", name=name, help=summary, group=group, sort_key=position)


def main() -> None:
    # gRPC reads both as it is imported. Its fork handlers make a few starts of subprocesses fail.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Imports and steps both make many objects and few cycles, so the usual threshold would only waste time.
    gc.set_threshold(10_000, 20, 50)
    atexit.register(gc.freeze)  # So would collecting everything on the way out.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        for position, argument in enumerate(sys.argv[1:], 1):
            if argument != argument.encode(errors="replace").decode():
                _fail(f"argument {position} is not UTF-8 text", Exit.USAGE)
        app()
    except CycloptsError as error:
        error.verbose = False
        cause = str(error).replace("Unused Tokens:", "Unexpected arguments:")
        _fail(f"{cause} See `{' '.join(['turnwire', *(error.command_chain or ()), '--help'])}`.", Exit.USAGE)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
    except Exception as error:
        _fail(*_explain(error))


def _explain(error: Exception) -> tuple[str, Exit]:
    """What to tell the user. Anything else is a bug, and keeps its traceback."""
    from grpc import StatusCode

    from turnwire import TurnwireError
    from turnwire_server.util.errors import ConfigError

    match error:
        case ExceptionGroup():
            return _explain(error.exceptions[0])
        case ConfigError():
            return str(error), Exit.USAGE
        case TurnwireError(code=StatusCode.INVALID_ARGUMENT | StatusCode.NOT_FOUND):
            return error.message, Exit.USAGE
        case TurnwireError(code=StatusCode.UNAUTHENTICATED):
            return f"{error.message}; check --token or TURNWIRE_TOKEN", Exit.USAGE
        case TurnwireError():
            return error.message, Exit.FAILED
        case OSError(filename=str(path)):
            return f"{path}: {error.strerror}", Exit.USAGE
        case OSError():
            # Otherwise Python fails again as it flushes on its way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if isinstance(error, BrokenPipeError):
                return "the output was closed before all was written", Exit.PIPE_CLOSED
            return error.strerror or str(error), Exit.FAILED
    raise error


def _fail(message: str, code: Exit) -> NoReturn:
    complain(message)
    sys.exit(code)
