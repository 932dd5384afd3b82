"""Daily totals and quotas. They span a tenant's sessions, so each is checked in the append."""

from collections.abc import Sequence
from decimal import Decimal

from turnwire_server.session.transaction import AgentCheck, Denial, LimitCheck
from turnwire_server.store import kill_switches, stored_agents
from turnwire_server.store.daily_totals import DailyTotals
from turnwire_server.store.databases.base import Connection
from turnwire_server.store.runs import IS_LIVE
from turnwire_server.util.clock import utc_day
from turnwire_server.util.errors import over_limit


class Denied(Exception):
    """A kill switch or a daily limit refused some calls of an append. `denials` has the reasons, by call id."""

    def __init__(self, denials: dict[str, Denial]) -> None:
        self.denials = denials


async def check_and_debit(connection: Connection, tenant: str, limit_checks: Sequence[LimitCheck], now: float) -> None:
    """Checks calls against the kill switches, their agents and daily limits, and debits them.

    It raises `Denied` with all that are refused, so that the change is made again only once.
    """
    switches = await kill_switches.engaged(connection, tenant)
    totals = DailyTotals(connection, tenant, utc_day(now))
    if arguments := {debit.argument for limit_check in limit_checks for debit in limit_check.debits}:
        await totals.lock_and_read(arguments)
    denials = {}
    for limit_check in limit_checks:
        denial = kill_switches.switched_off(limit_check, switches)
        for agent in limit_check.agents:
            denial = denial or await _withdrawn(connection, tenant, agent)
        if denial := denial or _past_daily_limit(limit_check, totals):
            denials[limit_check.call_id] = denial
        elif limit_check.spend and limit_check.debits:
            await totals.add(limit_check)
    if denials:
        raise Denied(denials)


async def _withdrawn(connection: Connection, tenant: str, check: AgentCheck) -> Denial | None:
    number = await stored_agents.published_number(connection, tenant, check.name)
    if number == check.published_version:
        return None
    return check.judge(await stored_agents.get(connection.execute, tenant, check.name, number) if number else None)


def _past_daily_limit(limit_check: LimitCheck, totals: DailyTotals) -> Denial | None:
    for debit in limit_check.debits:
        limit = debit.daily_limit
        if debit.amount > (left := max(limit - totals.spent(debit, limit_check), Decimal())):
            return Denial("limit", f"it would pass the daily limit of {limit:f}, of which {left:f} is left")
    return None


async def check_live_runs(connection: Connection, tenant: str, quota: int) -> None:
    """Refuses an append that has taken the tenant past its quota of live runs. Sub-agents do not count."""
    await connection.lock([f"runs\0{tenant}".encode()])
    sql = f"SELECT count(*) FROM runs WHERE tenant = $1 AND {IS_LIVE} AND parent_id = ''"
    [(live,)] = await connection.execute(sql, tenant)
    if live > quota:
        raise over_limit(f"the tenant already has its quota of {quota} runs that have not ended")
