"""The client's methods for stored agents."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from datetime import datetime
from decimal import Decimal
from typing import Literal, Unpack

from turnwire import v1 as pb
from turnwire._commands import new_request_id
from turnwire._verbs import Verbs, timestamp
from turnwire.options import AgentOptions, agent_message


class AgentVerbs(Verbs):
    """The methods of `Client` that keep a tenant's own agents. All but `list_agents` need the scope `admin`."""

    async def put_agent(
        self,
        name: str,
        *,
        extends: str = "",
        expected_version: int | None = None,
        publish: bool = True,
        end_users: bool | None = None,
        request_id: str = "",
        **options: Unpack[AgentOptions],
    ) -> pb.AgentVersion:
        """Stores a new version, which takes nothing from the one before. To edit one, give its `agent` as `agent`.

        It is refused unless `expected_version`, if given, is the newest so far. 0 means that there is none.
        """
        request = pb.PutAgentRequest(
            request_id=request_id or new_request_id(),
            name=name,
            agent=agent_message(options, extends=bool(extends)),
            extends=extends,
            expected_version=expected_version,
            draft=not publish,
            end_users=end_users,
        )
        return (await self._connection.call(request, pb.PutAgentResponse)).version

    async def get_agent(self, name: str, version: int = 0) -> pb.AgentVersion:
        """With no `version`, the published one or, if none is, the newest."""
        request = pb.GetAgentRequest(name=name, version=version)
        return (await self._connection.call(request, pb.GetAgentResponse)).version

    async def list_agents(self) -> list[pb.AgentSummary]:
        """The agents in the server's config that this tenant may run, and then its stored ones."""
        return [each async for each in self._connection.pages(pb.ListAgentsRequest(), pb.ListAgentsResponse, "agents")]

    def list_agent_versions(self, name: str) -> AsyncIterator[pb.AgentVersion]:
        """Newest first."""
        return self._connection.pages(pb.ListAgentVersionsRequest(name=name), pb.ListAgentVersionsResponse, "versions")

    async def publish_agent(
        self, name: str, version: int, *, expected_published_version: int | None = None
    ) -> pb.AgentVersion:
        """Makes a version the one that runs. An earlier one rolls the agent back."""
        request = pb.PublishAgentRequest(
            name=name, version=version, expected_published_version=expected_published_version
        )
        return (await self._connection.call(request, pb.PublishAgentResponse)).version

    async def archive_agent(self, name: str) -> None:
        """Stops the agent from being started, until a version is published again."""
        await self._connection.call(pb.ArchiveAgentRequest(name=name), pb.ArchiveAgentResponse)

    async def rehearse(
        self,
        agent: str,
        *,
        since: datetime | None = None,
        rated: Literal["", "up", "down"] = "",
        max_cost_usd: Decimal | float | str | None = None,
        on_progress: Callable[[pb.RehearsalProgress], object] | None = None,
    ) -> pb.RehearsalReport:
        """Runs a version, such as "support@8", on the input of that agent's stored runs, and dispatches nothing.

        Its model calls cost money, until it ends or is cancelled. It needs the scope `read` too.
        """
        request = pb.RehearseRequest(agent=agent, rated=rated, since_time=timestamp(since))
        if max_cost_usd is not None:
            request.max_cost_usd = agent_message({"max_cost_usd": max_cost_usd}).budget.max_cost_usd
        report = pb.RehearsalReport()
        async with aclosing(self._read_once(request)) as frames:
            async for frame in frames:
                report.MergeFrom(frame.report)
                if on_progress and frame.HasField("progress"):
                    on_progress(frame.progress)
        return report
