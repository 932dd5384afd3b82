"""Kill switches, daily totals and quotas. They span a tenant's sessions, so each is checked in the append."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from fnmatch import fnmatchcase

from turnwire import v1 as pb
from turnwire_server.session.transaction import Denial, LimitCheck
from turnwire_server.store.databases.base import Connection, Database, Row
from turnwire_server.store.reports import audit
from turnwire_server.store.runs import IS_LIVE
from turnwire_server.util.clock import utc_day
from turnwire_server.util.errors import over_limit

MAX_SWITCHES = 256


class Denied(Exception):
    """A kill switch or a daily limit refused some calls of an append. `denials` has the reasons, by call id."""

    def __init__(self, denials: dict[str, Denial]) -> None:
        self.denials = denials


async def check_and_debit(connection: Connection, tenant: str, limit_checks: Sequence[LimitCheck], now: float) -> None:
    """Checks calls against the kill switches and daily limits, and debits them.

    It raises `Denied` with all that are refused, so that the change is made again only once.
    """
    switches = await connection.execute("SELECT pattern, reason FROM switches WHERE tenant = $1", tenant)
    day = utc_day(now)
    # Locked in one order, so that two appends cannot deadlock.
    counters = sorted({debit.counter for limit_check in limit_checks for debit in limit_check.debits})
    totals = {counter: await _lock(connection, tenant, counter, day) for counter in counters}
    denials = {}
    for limit_check in limit_checks:
        if denial := _switched_off(limit_check, switches) or _past_daily_limit(limit_check, totals):
            denials[limit_check.call_id] = denial
        elif limit_check.spend:
            for debit in limit_check.debits:
                totals[debit.counter] += debit.amount
    if denials:
        raise Denied(denials)
    for counter, total in totals.items():
        sql = "UPDATE counters SET total = $4 WHERE tenant = $1 AND name = $2 AND day = $3"
        await connection.execute(sql, tenant, counter, day, str(total))


def _switched_off(limit_check: LimitCheck, switches: Sequence[Row]) -> Denial | None:
    for pattern, reason in switches:
        if any(fnmatchcase(name, pattern) for name in (limit_check.tool_name, limit_check.origin_name) if name):
            return Denial("kill_switch", "an operator has switched this tool off" + (f" ({reason})" if reason else ""))
    return None


def _past_daily_limit(limit_check: LimitCheck, totals: Mapping[str, Decimal]) -> Denial | None:
    for debit in limit_check.debits:
        limit = debit.daily_limit
        if debit.amount > (left := max(limit - totals[debit.counter], Decimal())):
            return Denial("limit", f"it would pass the daily limit of {limit:f}, of which {left:f} is left")
    return None


async def check_live_runs(connection: Connection, tenant: str, quota: int) -> None:
    """Refuses an append that has taken the tenant past its quota of live runs. Sub-agents do not count."""
    await _lock(connection, tenant, "runs", 0)
    sql = f"SELECT count(*) FROM runs WHERE tenant = $1 AND {IS_LIVE} AND parent_id = ''"
    [(live,)] = await connection.execute(sql, tenant)
    if live > quota:
        raise over_limit(f"the tenant already has its quota of {quota} runs that have not ended")


async def set_switch(database: Database, tenant: str, request: pb.SetKillSwitchRequest, by: str, now: float) -> None:
    """Engages or releases a kill switch, and audits who did."""
    pattern = request.kill_switch.tool_pattern
    reason = request.kill_switch.reason

    async def write(connection: Connection) -> None:
        if request.engaged:
            sql = (
                "INSERT INTO switches (tenant, pattern, reason) VALUES ($1, $2, $3) "
                "ON CONFLICT (tenant, pattern) DO UPDATE SET reason = $3"
            )
            await connection.execute(sql, tenant, pattern, reason)
            [(count,)] = await connection.execute("SELECT count(*) FROM switches WHERE tenant = $1", tenant)
            if count > MAX_SWITCHES and pattern != "*":
                raise over_limit(f'a tenant has up to {MAX_SWITCHES} kill switches; use a wider pattern, or "*"')
        else:
            await connection.execute("DELETE FROM switches WHERE tenant = $1 AND pattern = $2", tenant, pattern)
        decision = "switched_off" if request.engaged else "switched_on"
        entry = pb.AuditEntry(decision=decision, decided_by=by, reason=reason, tool_name=pattern)
        await audit.write(connection, tenant, entry, now)

    await database.transact(write)


async def list_switches(database: Database, tenant: str) -> list[pb.KillSwitch]:
    rows = await database.query("SELECT pattern, reason FROM switches WHERE tenant = $1", tenant)
    return [pb.KillSwitch(tool_pattern=pattern, reason=reason) for pattern, reason in sorted(map(tuple, rows))]


async def _lock(connection: Connection, tenant: str, name: str, day: int) -> Decimal:
    """Locks a counter's row until the transaction ends, and returns its total."""
    [(total,)] = await connection.execute(
        "INSERT INTO counters (tenant, name, day, total) VALUES ($1, $2, $3, '0') ON CONFLICT (tenant, name, day) "
        "DO UPDATE SET total = counters.total RETURNING total",
        *(tenant, name, day),
    )
    return Decimal(total)
