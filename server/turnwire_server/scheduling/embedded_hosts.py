"""The hosted tools of an embedded server, which need not wait for the host of a process that has gone."""

from turnwire_server.tools.hosts import Hosts
from turnwire_server.tools.hosts.relay import HOST_WENT_AWAY
from turnwire_server.tools.source import Delivery, Outcome


class EmbeddedHosts(Hosts):
    """Another process's host never connects here. Only one of a named toolset may be reached, through the relay."""

    async def execute(self, delivery: Delivery) -> Outcome:
        attempt = delivery.attempt
        is_relayed = self._journals.database.bus is not None and not delivery.tool.owner
        is_here = self.directory.connection(delivery.host_tenant, delivery.executor) is not None
        if delivery.resumed and not (is_here or is_relayed or attempt.run.calls[delivery.logged_id].returned):
            return HOST_WENT_AWAY
        return await super().execute(delivery)
