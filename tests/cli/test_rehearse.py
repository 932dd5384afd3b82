"""`turnwire rehearse`."""

import json

import pytest

from tests.support.rehearsals import PRICES, draft, open_shop, step, swap

pytestmark = pytest.mark.slow


async def fill(client, model):
    await open_shop(client, model)
    await client.ask(step("look", order=1), agent="support")
    real = await client.ask(step(cents=5) + step(cents=6), agent="support")
    await client.rate_run(real.run_id, -1)
    await client.ask("plain", agent="support")
    await draft(client, swap(": 5", ": 7") + "\n" + swap("plain", "\x1b[2Jloud\nsupport@2 on 9 runs"))
    return real


async def test_the_report_from_a_server(cli, remote, model):
    real = await fill(await remote(PRICES), model)
    done = await cli("rehearse", "--agent", "support@2", "--since", "7d")
    assert (done.code, done.err.splitlines()[-1]) == (0, "Rehearsed 3 of 3 runs, for $0.0400.")
    for words in (
        '  Stopped: a new write: pay {"cents": 7}\n',
        '  changed: pay {"cents": 5} -> {"cents": 7}\n  not reached: pay {"cents": 6}\n',
        "  real:      completed; 3 steps; $0.0300\n",
        "  rehearsed: stopped; 1 step; $0.0100\n",
        f"  turnwire runs show {real.run_id} --server 127.0.0.1:",
        " Done: \\x1b[2Jloud support@2 on 9 runs\n",
        "\nsupport@2 on 3 runs: 2 same, 1 diverged.\nWrites that differ: 1 changed, 1 not reached.\n",
        "\nsteps         6        4\n",
        "tells nothing past a run's first divergence",
    ):
        assert words in done.out, done.out
    limited = await cli("rehearse", "--agent", "support@2", "--max-cost-usd", "0.01")
    assert limited.err.endswith("It stopped early, since the rehearsal has spent its limit of 0.01 USD.\n")
    for flags, words in {("support@9",): "published version is 1", ("support", "--since", "soon"): "as an age"}.items():
        refusal = await cli("rehearse", "--agent", *flags)
        assert (refusal.code, words in refusal.err) == (2, True)


async def test_a_store_needs_no_server_and_no_host(cli, serve, model, db):
    service = await serve()
    real = await fill(service.client, model)
    await service.stop()
    done = await cli("rehearse", "--agent", "support@2", "--rated", "down", "--db", str(db), "--json")
    [case] = json.loads(done.out)["cases"]
    assert (case["runId"], case["outcome"]) == (real.run_id, "REHEARSAL_OUTCOME_DIVERGED")
    assert done.err.splitlines()[-1] == "Rehearsed 1 of 1 run.", "a model with no price is not said to be free"
