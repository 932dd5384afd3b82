from tests.support.gating import Till, principal
from turnwire import Client
from turnwire import v1 as pb
from turnwire.testing import Failure

CONFIG = """
[mcp_servers.files]
command = "./no-such-program"
[agents.help]
toolsets = ["shop", "bank"]
[tenants.b]
agents = []
models = ["other:*"]
mcp_servers = []
"""


async def test_health_shows_a_tenant_what_its_runs_depend_on(serve, model, db):
    config = principal("ann", "a") + principal("bob", "b") + CONFIG
    service = await serve(config, token="ann")
    ann = service.client
    hosting = (await serve(config, token="ann")).client if isinstance(db, str) else ann  # On another replica.
    model.script = [Failure(401)]
    await ann.ask("hi", mcp_servers=["files"])
    await hosting.host("shop", [Till().tool]).start()

    health = await ann.get_health()
    [host], [files], [key] = health.hosts, health.mcp_servers, health.resting_keys
    assert (host.principal, [(each.name, each.tool_count) for each in host.toolsets]) == ("ann", [("shop", 1)])
    assert (health.unserved_toolsets, files.connected, "no-such-program" in files.error) == (["bank"], False, True)
    assert (key.provider, key.key_number, key.cause) == ("scripted", 1, pb.FAILURE_CAUSE_AUTH)
    assert [(agent.name, agent.model) for agent in await ann.list_agents()] == [("help", "scripted:m")]
    async with Client(service.address, token="bob") as bob:
        assert (await bob.get_health(), await bob.list_agents()) == (pb.GetHealthResponse(), [])
