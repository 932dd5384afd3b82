import json
import logging
import os
import re
import signal

import pytest

from tests.support import troubles
from tests.support.gating import principal, refused
from tests.support.logs import logged, until_logged
from tests.support.servers import write_config
from tests.support.web import ANY_PORT, http_client
from turnwire import Client
from turnwire.testing import Gate, Reply
from turnwire_server.cli import logs
from turnwire_server.config import Config
from turnwire_server.util.log_fields import log_fields


@pytest.mark.slow
async def test_each_thing_that_an_operator_must_know_has_a_line_with_ids_and_no_content(spawn, model, tmp_path):
    config = troubles.CONFIG + principal("ann", "acme") + "[timeouts]\nlease = 0.5\n"
    server, gate = await spawn(config, http=ANY_PORT), Gate()
    async with Client(server.address, token="ann") as client:
        unknown, dead = await troubles.make_trouble(client, model)
        with refused("UNAUTHENTICATED"):
            async with Client(server.address, token="a-private-guess") as stranger:
                await stranger.get_run(dead.run_id)
        async with http_client(server, "a-private-guess") as http:
            await http.get("/metrics")
        await until_logged(server, "credentials_refused", 2)

        model.script = [Reply("private", hold=gate), "private"]
        cut_off = await client.start("private")
        await gate.reached()
        await server.kill()
        await server.start()
        assert (await until_logged(server, "takeover"))["run_id"] == cut_off.run_id

    write_config(tmp_path, model, config + '[principals.bob]\nscopes = []\ntoken = "private-token"\n[models."x:y"]')
    server.process.send_signal(signal.SIGHUP)
    assert 'models."x:y"' in (await until_logged(server, "reload_failed"))["message"]
    assert await server.kill(signal.SIGTERM) == 0

    ended = logged(server, "run_ended")[0]
    assert (ended["tenant"], ended["session_id"], ended["run_id"]) == ("acme", unknown.session_id, unknown.run_id)
    assert (ended["stop_reason"], ended["input_tokens"], ended["cost_usd"]) == (
        "completed",
        3000,
        unknown.receipt.cost.usd,
    )
    [call] = logged(server, "unknown_outcome")
    assert (call["run_id"], call["tool"], call["call_id"][:5]) == (unknown.run_id, "wire", "call_")
    [letter] = logged(server, "dead_letter")
    assert (letter["run_id"], letter["cause"], letter["level"]) == (dead.run_id, "invalid_request", "warning")
    assert [line["cause"] for line in logged(server, "retry")] == ["capacity"]
    assert all("127.0.0.1:" in line["peer"] for line in logged(server, "credentials_refused"))
    assert "private" not in server.log.read_text().replace(str(tmp_path), "")


async def test_a_flood_of_bad_tokens_is_counted_and_not_all_logged(serve, caplog, monkeypatch):
    monkeypatch.setattr("turnwire_server.api.auth.authenticator.LOGGED_REFUSALS_A_SECOND", 0)
    async with http_client(await serve(principal("ann"), http=ANY_PORT), "wrong") as http:
        await http.get("/metrics")
        assert not caplog.messages
        monkeypatch.undo()
        await http.get("/metrics")
    assert [record.fields["refusals"] for record in caplog.records] == [2]


def test_a_text_line_stays_one_line_and_hides_the_secrets_of_a_reloaded_config(capfd):
    log = logs.ServerLog(Config(), "text")
    log.hide_secrets_of(Config(principals={"ann": {"token": "open-sesame", "scopes": []}}))
    fields = log_fields("run_ended", steps=2, agent='a "b"\nERROR \x1b[2J', tenant="open-sesame", cause="")
    log.handle(logging.makeLogRecord({"msg": "first\nsecond", "levelname": "INFO"} | fields))
    log.flush()
    time, rest = capfd.readouterr().err.split(" ", 1)
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+\+00:00", time)
    assert rest == 'INFO first second event=run_ended steps=2 agent="a \\"b\\"\\nERROR \\u001b[2J" tenant="***"\n'


def test_a_reader_who_stalls_holds_up_nothing_and_is_told_what_was_dropped(monkeypatch):
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "w") as stderr:
        monkeypatch.setattr("sys.stderr", stderr)
        monkeypatch.setattr(logs, "MAX_UNWRITTEN_LINES", 4)
        log = logs.ServerLog(Config(), "json")
        for _ in range(100):
            log.handle(logging.makeLogRecord({"msg": "x" * 100_000}))
        written = dropped = 0
        while written + dropped < 100:
            entry = json.loads(reader.readline())
            written += entry["message"].startswith("x")
            dropped += entry.get("count", 0)
            log.handle(logging.makeLogRecord({"msg": "the next line brings the count"}))
        assert 0 < written < dropped
        log.flush()
