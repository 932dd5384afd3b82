"""`turnwire conformance`: checks an SDK, through its adapter."""

import signal
from fnmatch import fnmatchcase
from typing import Annotated

from cyclopts import Parameter

from turnwire_server.cli.terminal import Exit, show
from turnwire_server.conformance.cases import CASES
from turnwire_server.conformance.kit import run_cases
from turnwire_server.util.errors import ConfigError


async def conformance(
    *command: str,
    only: Annotated[tuple[str, ...], Parameter(metavar="PATTERN", show_default=False)] = (),
    list_cases: Annotated[bool, Parameter(name="--list", show_default=False)] = False,
) -> Exit:
    """Check that an SDK keeps the protocol's rules when things break.

    Parameters
    ----------
    command
        After `--`, the command that runs the SDK's adapter.
    only
        Run only the cases whose names match, such as 'cancel/*'. It can be repeated.
    list_cases
        Name the cases, and run none.
    """
    for pattern in only:
        if not any(fnmatchcase(case.name, pattern) for case in CASES):
            raise ConfigError(f"--only: no case matches {pattern!r}; --list names them")
    cases = [case for case in CASES if not only or any(fnmatchcase(case.name, pattern) for pattern in only)]
    if list_cases:
        for case in cases:
            show(case.name)
        return Exit.OK
    if not command:
        raise ConfigError("name the adapter's command: turnwire conformance -- COMMAND...")
    # As on Ctrl-C, so that the kit's servers do not outlive it.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    failures = await run_cases(command, cases, _show_outcome)
    show(f"{len(cases) - failures} passed, {failures} failed", "bold")
    return Exit.FAILED if failures else Exit.OK


def _show_outcome(case: str, failure: str | None) -> None:
    if failure is None:
        show(f"ok    {case}")
    else:
        show(f"FAIL  {case}: {failure}", "red")
