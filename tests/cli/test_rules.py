"""`turnwire rules backtest`."""

import json
import tomllib
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.drafts import calling, rule, script
from tests.support.gating import Till, principal
from tests.support.stores import rows_by_table
from turnwire import Tier
from turnwire_server.cli import rules
from turnwire_server.util.errors import ConfigError

DRAFT = rule("args.cents < 100", name="small") + rule("args.cent < 1", otherwise="log") + rule("true", "refund")


async def fill(client, model):
    """Leaves one call denied, one approved and one waiting, after eleven that nobody was asked about."""
    model.script = script
    await client.ask("".join(calling(cents=each) for each in range(11)), tools=[Till().tool])
    await client.host("shop", [Till(tier=Tier.ALWAYS_CONFIRM).tool]).start()
    for cents, verb in ((20, client.deny), (30, client.approve), (500, None)):
        result = await client.ask(calling(cents=cents), toolsets=["shop"])
        if verb:
            await verb(result.pending_approvals[0].approval_id, "no", approver="Ann")
            await client.wait(result)
    return result.pending_approvals[0]


async def test_the_report_from_a_server(cli, remote, model):
    waiting = await fill(await remote(), model)
    (cli.folder / "draft.toml").write_text(DRAFT)
    done = await cli("rules", "backtest", "draft.toml", "--since", "30d")
    assert (done.code, done.err.splitlines()[-1]) == (0, "Read 4 of 4 sessions.")
    for words in (
        "small (block): 14 calls judged, 1 failed\n",
        f'{waiting.call_id}  pay {{"cents": 500}}\n      turnwire runs show {waiting.run_id} --server 127.0.0.1:',
        "14 with no value, which may be the rule's own mistake: there is no key 'cent'\n",
        "and 4 more, which --json lists\n",
        "refund (block): 'refund' matched no call that was dispatched or asked about\n",
        "Of 1 approval given, the draft would have spared 1.\n",
        "It would have let through 1 call that an approver denied or edited.\n",
        'pay {"cents": 20}\n      denied by Ann: no\n',
    ):
        assert words in done.out


@pytest.mark.slow
async def test_a_store_is_only_read_and_the_config_needs_no_secret(cli, serve, model, db):
    """A backup is held, and any other command would ask its approvals again."""
    waiting = await fill((await serve(principal("ann", "acme"), token="ann")).client, model)
    assert (await cli("backup", "copy.db", "--db", str(db))).code == 0
    secret = '"env:NOT_SET"'
    config = f'db = "copy.db"\nhttp_listen = "127.0.0.1:7421"\nplugins = ["no.such:plugin"]\n{DRAFT}'
    config += f'[principals.ann]\ntenant = "acme"\ntoken = {secret}\nscopes = ["run"]\n'
    config += f'[[webhooks]]\ntenant = "acme"\nurl = "http://127.0.0.1:1/"\nsecret = {secret}\n'
    config += '[mcp_servers.marker]\ncommand = "touch"\nargs = ["started"]\n'
    (cli.folder / "turnwire.toml").write_text(config)
    before, requests = await rows_by_table(cli.folder / "copy.db"), len(model.requests)
    assert (
        f"http://127.0.0.1:7421/console/runs/{waiting.run_id}\n"
        in (await cli("rules", "backtest", "turnwire.toml")).out
    )
    assert await rows_by_table(cli.folder / "copy.db") == before
    assert len(model.requests) == requests and not (cli.folder / "started").exists()

    report = json.loads((await cli("rules", "backtest", "turnwire.toml", "--db", str(db), "--json")).out)
    counts = [(each["name"], each["judged"], len(each["failed"])) for each in report["rules"]]
    assert counts == [("small", 14, 1), ("pay", 14, 14), ("refund", 0, 0)]
    [failed], [denied] = report["rules"][0]["failed"], report["let_through"]
    assert (failed["session_id"], failed["call_id"]) == (waiting.session_id, waiting.call_id)
    assert (report["approvals_spared"], denied["decision"], denied["approver"]) == (1, "denied", "Ann")

    nothing = await cli("rules", "backtest", "turnwire.toml", "--agent", "clerk")
    assert "No stored call fits --since and --agent." in nothing.err
    (cli.folder / "draft.toml").write_text(rule("arg.cents < 1", name="cap"))
    mistaken = await cli("rules", "backtest", "draft.toml", "--json")
    assert (mistaken.code, mistaken.out) == (2, "")
    assert "turnwire: draft.toml: tool_rules.0: rule 'cap': require:" in mistaken.err


def test_only_the_rules_of_a_config_are_sent():
    own = {"match": 'é"\\\n\x7f😀', "repeatable": True, "once_within_seconds": float("inf"), "limit": {"per_day": 0.1}}
    config = {"db": "secret", "tool_rules": [own], "tenants": {"a.b": {"tool_rules": [own], "models": ["secret"]}}}
    sent = tomllib.loads(rules.without_secrets(config))
    assert sent == {"db": "", "tool_rules": [own], "tenants": {"a.b": {"tool_rules": [own], "models": [""]}}}


def test_since_is_an_age_or_a_time():
    for text, days in {"30d": 30, "36h": 1.5, "2w": 14, "0.5d": 0.5, "1440m": 1}.items():
        assert datetime.now(UTC) - timedelta(days, 60) < rules.time_of(text) <= datetime.now(UTC) - timedelta(days)
    assert rules.time_of("2026-03-01T14:30+01:00") == datetime(2026, 3, 1, 13, 30, tzinfo=UTC)
    for text in ("", "30", "1y", "-1d", "9" * 30 + "d"):
        with pytest.raises(ConfigError, match="write --since as an age"):
            rules.time_of(text)
