"""What a rehearsal's model calls cost. It is real money, and all that a rehearsal leaves in the real store."""

from copy import copy
from decimal import Decimal

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.policy import agents
from turnwire_server.policy.daily_quotas import DailyQuotas, DailyQuotaSpent
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import sessions
from turnwire_server.store.databases.base import Connection
from turnwire_server.store.log import SessionRef
from turnwire_server.store.reports import usage
from turnwire_server.util.errors import invalid


class Meter(DailyQuotas):
    """Stands in for the daily quotas, which are asked before each request. The tenant pays, and none of its users."""

    def __init__(self, real: Services, tenant: str, agent: str, limit: Decimal | None) -> None:
        self._real = real
        self._tenant = tenant
        self._payer = pb.RunInfo(name=f"rehearsal of {agent}")
        self._limit = limit
        self._unsaved: list[Transaction] = []
        self.session_id = ""
        """The stored session that is being played. Once that is erased, no model may be shown it."""
        self.usd = Decimal()
        self.stopped_because = ""

    def check_prices(self, agent: pb.Agent) -> None:
        for name in filter(None, agents.models_of(agent)) if self._limit is not None else ():
            if not self._real.models.resolve(name).priced:
                problem = f"a limit on cost needs a price for {name}; give one in the server's config"
                raise invalid("max_cost_usd", problem)

    def apply_to(self, tenant: str, user_key: str) -> bool:
        return True

    async def check(self, tenant: str, user_key: str) -> None:
        await self.save()
        await self.check_session()
        if self._limit is not None and self.usd >= self._limit:
            self.stopped_because = f"the rehearsal has spent its limit of {self._limit} USD"
            raise DailyQuotaSpent(self._limit, is_users=False)
        try:
            await self._real.daily_quotas.check(tenant, "")
        except DailyQuotaSpent as spent:
            self.stopped_because = str(spent)
            raise

    async def check_session(self) -> None:
        await sessions.get(self._real.database, SessionRef(self._tenant, self.session_id))

    def committed(self, key: SessionRef, tx: Transaction) -> None:
        """Observes the scratch log."""
        for kind, event in tx.events:
            if kind == "model_call_ended" and (run := tx.committed.run):
                ended = event.model_call_ended
                self.usd += Decimal(ended.cost_usd or 0) + Decimal(ended.unreported.cost_usd or 0)
                payer = Run(self._payer, Plan(), {}, open_model_call=run.open_model_call)
                spending = Transaction(SessionState(run=payer), self._real.clock.now(), {})
                spending.events.append((kind, today := copy(event)))
                today.time.FromSeconds(int(spending.now))
                self._unsaved.append(spending)

    async def save(self) -> None:
        async def write(connection: Connection) -> None:
            for spending in unsaved:
                await usage.add(connection, self._tenant, "", spending)

        unsaved, self._unsaved = self._unsaved, []
        if unsaved:
            await self._real.database.transact(write)
