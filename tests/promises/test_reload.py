import asyncio
import logging
import signal
import ssl

import httpx
import pytest
import trustme

from tests.support.clock import ManualClock
from tests.support.events import until
from tests.support.gating import Till, outcome, principal, refused
from tests.support.logs import until_logged
from tests.support.servers import write_config
from tests.support.web import ANY_PORT, JWT, SECRET, enveloped, frames_in, http_client, signed
from turnwire import Client, Tier, Tls
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply, ScriptedModel, Usage
from turnwire_server.config import load_config

TLS = '[tls]\ncertificate = "server.pem"\nkey = "server.key"\nclient_ca = "ca.pem"\n'
WATCH = "/turnwire.v1.AgentService/Watch"


@pytest.fixture
def reload(tmp_path, model):
    def rewrite_and_reload(service, extra):
        write_config(tmp_path, model, extra)
        service.server.reload(lambda: load_config(service.config))

    return rewrite_and_reload


async def calculate(client):
    return await client.invoke("calculator", {"expression": "1"}, builtin_tools=["calculator"])


async def watching(client, session_id):
    stream = client.stubs.agent.Watch(pb.WatchRequest(session_id=session_id))
    await stream.read()
    return stream


async def read_to_the_end(stream):
    while await stream.read():
        pass


def issue(folder):
    """Writes a new authority's files, and returns how its client connects by gRPC and by HTTP."""
    authority = trustme.CA()
    own, clients = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.test")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    own.cert_chain_pems[0].write_to_path(folder / "server.pem")
    own.private_key_pem.write_to_path(folder / "server.key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    clients.configure_cert(context)
    return Tls(authority.cert_pem.bytes(), clients.cert_chain_pems[0].bytes(), clients.private_key_pem.bytes()), context


@pytest.mark.slow
async def test_sighup_renews_a_token_from_its_file_and_both_ports_certificates_under_a_live_run(spawn, model, tmp_path):
    old_tls, old_context = issue(tmp_path)
    (tmp_path / "token").write_text("the-first-token\n")
    bob = '[principals.bob]\nscopes = ["run"]\ntoken = { file = "token" }\n'
    server, gate = await spawn(TLS + principal("ann") + bob, http=ANY_PORT), Gate()
    model.script = [Reply("still here", hold=gate)]
    async with Client(server.address, token="ann", tls=old_tls) as ann:
        run = await ann.run("go")
        await gate.reached()
        (tmp_path / "server.key").write_bytes(old_tls.private_key)
        server.process.send_signal(signal.SIGHUP)
        assert "files in [tls]" in (await until_logged(server, "reload_failed"))["message"]
        assert (await ann.get_health()).last_reload_failed
        async with http_client(server, scheme="https", verify=old_context) as http:
            assert (await http.get("/livez")).status_code == 200

        new_tls, new_context = issue(tmp_path)
        (tmp_path / "token").write_bytes(b"\xef\xbb\xbfthe-second-token\r\n")
        server.process.send_signal(signal.SIGHUP)
        assert (await until_logged(server, "reloaded"))["changed"] == "principals"
        gate.open()
        ended = await until(run, "run_ended")
        assert (ended.text, ended.receipt.attempts) == ("still here", 1)

    async with Client(server.address, token="the-second-token", tls=new_tls) as client:
        assert outcome(await calculate(client)) == "ok"
    async with http_client(server, scheme="https", verify=new_context) as http:
        assert (await http.get("/livez")).status_code == 200
    with refused("UNAUTHENTICATED"):
        async with Client(server.address, token="the-first-token", tls=new_tls) as client:
            await calculate(client)
    # A client of the old authority is turned away, although it trusts the new server.
    with refused("UNAVAILABLE"):
        async with Client(
            server.address, token="ann", tls=Tls(new_tls.root_certificates, old_tls.certificate, old_tls.private_key)
        ) as old:
            await calculate(old)
    old_context.load_verify_locations(tmp_path / "ca.pem")
    with pytest.raises((httpx.TransportError, ssl.SSLError)):
        async with http_client(server, scheme="https", verify=old_context) as http:
            await http.get("/livez")
    assert await server.kill(signal.SIGTERM) == 0


async def test_two_tokens_work_during_a_rotation_and_then_the_old_ones_requests_end(serve, reload, model):
    def tokens(*names):
        return f'[principals.ann]\nscopes = ["run", "read", "host"]\ntokens = {list(names)}\n'

    service, gate = await serve(tokens("old"), token="old", http=ANY_PORT), Gate()
    model.script = [Reply("done", hold=gate)]
    ack = await service.client.start("go")
    await gate.reached()
    reload(service, tokens("old", "new"))
    async with Client(service.address, token="new") as new, http_client(service, "old") as http:
        kept = await new.attach(ack.run_id)
        watch = await watching(service.client, ack.session_id)
        asking = service.client.stubs.agent.Ask(pb.AskRequest(run_id=ack.run_id))
        attached = service.client.stubs.agent.Run()
        await attached.write(pb.RunRequest(attach=pb.Attach(run_id=ack.run_id)))
        await attached.read()
        host = service.client.stubs.tool.Host()
        await host.write(pb.HostRequest(hello=pb.Hello(instance_id="one")))
        await host.initial_metadata()
        body = enveloped(pb.WatchRequest(session_id=ack.session_id).SerializeToString())
        headers = {"content-type": "application/connect+proto"}
        async with http.stream("POST", WATCH, content=body, headers=headers) as response:
            pieces = response.aiter_bytes()
            received = await anext(pieces)
            reload(service, tokens("new"))
            received += b"".join([piece async for piece in pieces])
        assert frames_in(received)[1]["error"]["code"] == "unauthenticated"
        for stream in (watch, attached, host):
            with refused("UNAUTHENTICATED", "revoked"):
                await read_to_the_end(stream)
        with refused("UNAUTHENTICATED"):
            await asking
        gate.open()
        assert (await until(kept, "run_ended")).text == "done"


@pytest.mark.parametrize(
    ("before", "token", "after", "ending", "next_call"),
    [
        (principal("ann"), "ann", principal("ann", scopes=["host"]), "UNAVAILABLE", "PERMISSION_DENIED"),
        (JWT, None, JWT.replace(SECRET, SECRET[::-1]), "UNAVAILABLE", "UNAUTHENTICATED"),
        (JWT, None, principal("ann"), "UNAUTHENTICATED", "UNAUTHENTICATED"),
        ("", "any", principal("ann"), "UNAUTHENTICATED", "UNAUTHENTICATED"),
    ],
)
async def test_a_stream_does_not_outlive_its_rights(serve, reload, model, before, token, after, ending, next_call):
    model.script = ["hello"]
    service = await serve(before + "[agents.support]", token=token or signed("ann"))
    session_id = (await service.client.ask("go", agent="support")).session_id
    watch = await watching(service.client, session_id)
    reload(service, after)
    with refused(ending):
        await read_to_the_end(watch)
    with refused(next_call):
        await service.client.get_session(session_id)


async def test_agents_and_tenants_apply_to_the_next_start(serve, reload, model):
    service, model.script = await serve('[agents.support]\ninstructions = "Be curt."'), ["hello"]
    reload(service, '[agents.support]\ninstructions = "Be kind."\n[tenants.default]\ninline_agents = false')
    await service.client.ask("go", agent="support")
    assert "Be kind." in model.requests[0].system
    with refused("PERMISSION_DENIED"):
        await service.client.ask("go")


async def test_a_run_under_way_takes_up_a_new_provider_and_a_new_limit(serve, reload, model):
    def provider(served_by):
        return f'[providers.own]\nbase_url = "{served_by.base_url}"\n'

    service, gate, till = await serve(provider(model)), Gate(), Till(tier=Tier.READ_ONLY)
    model.script = [Reply(calls=[Call("pay", {"cents": 500})], hold=gate)]
    asking = asyncio.create_task(service.client.ask("go", model="own:m", tools=[till.tool]))
    await gate.reached()
    with ScriptedModel(["from the new address"]) as moved:
        rule = '[[tool_rules]]\nmatch = "pay"\nlimit = { argument = "cents", per_call = 100 }\n'
        reload(service, provider(moved) + rule)
        gate.open()
        result = await asking
    assert (result.text, result.receipt.attempts, result.receipt.tools.blocked) == ("from the new address", 1, 1)
    assert till.paid == []


async def test_a_new_daily_quota_counts_what_was_spent_before_the_reload(serve, reload, model):
    price = '[models."scripted:m"]\ninput_price = 1000000\noutput_price = 0\n'
    service, model.script = await serve(price, clock=ManualClock()), lambda request: Reply("hello", usage=Usage(5, 1))
    await service.client.ask("go")
    reload(service, price + "[tenants.default]\nmax_daily_usd = 1")
    with refused("RESOURCE_EXHAUSTED", "daily quota of 1 USD"):
        await service.client.ask("go")
    reload(service, price + "[tenants.default]\nmax_daily_usd = 6")
    assert (await service.client.ask("go")).text == "hello"
    with refused("RESOURCE_EXHAUSTED", "daily quota of 6 USD"):
        await service.client.ask("go")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (principal("bob") + "[agents", "turnwire.toml: Expected"),
        (principal("bob") + "[agents.a]\nmodle = 1", "agents.a.modle: unknown key"),
        (principal("bob") + '[models."nowhere:m"]', 'models."nowhere:m"'),
        (principal("bob") + '[principals.eve]\nscopes = []\ntokens = ["bob"]', "bob has the same credentials"),
        ('[principals.bob]\nscopes = []\ntoken = { file = "gone" }', "gone: No such file"),
        ('[principals.bob]\nscopes = []\ntoken = { file = "empty" }', "empty: the file is empty"),
        ('[principals.bob]\nscopes = []\ntoken = { path = "empty" }', '{ file = "PATH" }'),
        (principal("bob") + TLS, "turning TLS on or off needs a restart"),
        ("", "every caller would be let in"),
    ],
)
async def test_a_bad_file_is_reported_and_the_old_config_stays(serve, reload, caplog, tmp_path, text, cause):
    service = await serve(principal("ann"), token="ann")
    (tmp_path / "empty").write_text("\n")
    reload(service, text)
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert cause in record.getMessage()
    caplog.clear()
    assert outcome(await calculate(service.client)) == "ok"
    with refused("UNAUTHENTICATED"):
        async with Client(service.address, token="bob") as bob:
            await calculate(bob)


async def test_keys_that_need_a_restart_are_named_and_the_rest_apply(serve, reload, caplog):
    service = await serve()
    for _ in range(2):
        caplog.clear()
        reload(service, "[timeouts]\ndrain = 1\n[limits]\nmax_queued_runs = 1\n[agents.new]")
        assert caplog.messages[-1] == "these changes need a restart: limits,timeouts"
    await service.client.list_tools(agent="new")


@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.parametrize("declared", [{}, {"tier": Tier.READ_ONLY}, {"tier": Tier.CONFIRM_ONCE}], ids=str)
async def test_a_raised_tier_reaches_a_run_that_began_before_it(serve, reload, model, declared, delegated):
    service, till, gate = await serve(), Till(**declared), Gate()
    first = Call("delegate", {"task": "pay"}) if delegated else Call("pay")
    model.script = [Reply(calls=[first], hold=gate), *[Call("pay")] * delegated, "Done.", "Done."]
    run = await service.client.run("go", tools=[till.tool], builtin_tools=["delegate"])
    await gate.reached()
    reload(service, '[[tool_rules]]\nmatch = "pay"\ntier = "always_confirm"')
    gate.open()
    asked = await until(run, "approval_requested")
    assert (asked.tier, till.paid) == (pb.TIER_ALWAYS_CONFIRM, [])
    await run.approve(asked.approval_id)
    assert ((await run.result()).text, till.paid) == ("Done.", [0])


@pytest.mark.parametrize(("tier", "paid"), [("always_confirm", []), ("read_only", [0])])
async def test_a_raised_tier_meets_the_ceiling_of_a_run_that_began_before_it(serve, reload, model, tier, paid):
    service, till, gate = await serve(), Till(), Gate()
    model.script = [Reply(calls=[Call("pay")], hold=gate), "Done."]
    run = await service.client.run("go", tools=[till.tool], risk_ceiling=Tier.CONFIRM_ONCE)
    await gate.reached()
    reload(service, f'[[tool_rules]]\nmatch = "pay"\ntier = "{tier}"')
    gate.open()
    assert ((await run.result()).text, till.paid) == ("Done.", paid)
