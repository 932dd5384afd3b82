"""`turnwire health`: a running server's hosts, and whatever keeps its runs from going on."""

from collections.abc import Iterator
from typing import Annotated

from cyclopts import Parameter

from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.terminal import Exit, note, one_line, show, show_json, show_table
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.wording import with_reason, word


async def health(
    *, json: Annotated[bool, Parameter(help="Print the report in protobuf JSON.")] = False, target: Target = EMBEDDED
) -> Exit:
    """List a running server's hosts and their toolsets, and what is amiss. It exits with 1 if anything is."""
    if not target.server:
        raise ConfigError("name a running server with --server; to check a config, use `turnwire doctor`")
    async with connect(target) as client:
        report = await client.get_health()
    problems = list(_problems(report))
    if json:
        show_json(report)
    else:
        if report.hosts:
            show_table(["PRINCIPAL", "INSTANCE", "CONNECTED", "CALLS", "TOOLSETS"], map(_cells, report.hosts))
        else:
            note("No host is connected.")
        for problem in problems:
            show(one_line(problem, 1000), "yellow")
    return Exit.FAILED if problems else Exit.OK


def _cells(host: pb.ConnectedHost) -> list[object]:
    toolsets = [f"{toolset.name} ({toolset.version})" for toolset in host.toolsets]
    toolsets += [f"{host.private_toolsets} private"] if host.private_toolsets else []
    return [host.principal, host.instance_id, formatting.when(host.connect_time), host.open_calls, ", ".join(toolsets)]


def _problems(report: pb.GetHealthResponse) -> Iterator[str]:
    if report.hold_reason:
        yield f"runs are held, because {report.hold_reason}"
    if report.last_reload_failed:
        yield "the last reload failed, so the config before it is still in force; the server's log says why"
    if report.scheduler_unavailable:
        yield "Temporal cannot be reached"
    for model in report.failing_models:
        cause = word(pb.FailureCause, model.cause)
        yield f"{model.model} failed at {formatting.when(model.fail_time)} ({cause}), and has not answered since"
    for switch in report.kill_switches:
        yield with_reason(f"a kill switch blocks calls of {switch.tool_pattern}", switch.reason)
    for name in report.unserved_toolsets:
        yield f"no host serves the toolset {name}"
    yield from (server.error for server in report.mcp_servers if server.error)
    for key in report.resting_keys:
        cause = word(pb.FailureCause, key.cause)
        end = formatting.when(key.end_time)
        yield f"key {key.key_number} of {key.model or key.provider} is in a cooldown until {end} ({cause})"
