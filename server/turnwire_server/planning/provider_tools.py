"""Decides which of a config agent's provider tools a run gets. They pass no gate, so no caller can add one."""

from collections.abc import Sequence

from turnwire_server.models.routing.catalog import Models
from turnwire_server.policy import agents
from turnwire_server.session.record_pb2 import Plan


def add_provider_tools(plan: Plan, configured: Sequence[str], models: Models) -> None:
    """Adds those that the caller's `allowed_tools` leaves, and warns of whatever will not work as the config says."""
    own_names = {tool.definition.name for tool in plan.tools}
    for name in dict.fromkeys(configured):
        if name in own_names:
            plan.warnings.append(f"the provider's {name} is left out, since the run has a tool of that name")
        elif agents.permits(plan.agent.allowed_tools or None, name):
            plan.provider_tools.append(name)
    for name in dict.fromkeys([plan.agent.model, *plan.agent.fallback_models]) if plan.provider_tools else ():
        model = models.resolve(name)
        if not model.has_provider_tools:
            plan.warnings.append(f"{name} has no provider tools, so it goes without {', '.join(plan.provider_tools)}")
        elif model.priced and not model.searches_are_priced:
            plan.warnings.append(
                f'the cost of {name} leaves out its searches; set web_search_price in [models."{name}"]'
            )
