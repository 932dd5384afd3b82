import json
import signal

import pytest
import trustme

from turnwire import Client, Tls
from turnwire.testing import Gate, Reply

SECURED = """
plugins = ["careless"]
tls = { certificate = "server.pem", key = "server.pem" }
principals.ops = { token = "open-sesame", scopes = ["run", "read"] }
"""
CARELESS_PLUGIN = """
import logging, os
logging.getLogger("careless").warning("using %s and open-sesame", os.environ["SOME_API_KEY"])
def on_run_end(run, transcript): pass
"""


@pytest.mark.slow
async def test_it_serves_over_tls_logs_no_key_and_drains_until_a_second_signal(cli, model):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(cli.folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cli.folder / "server.pem")
    (cli.folder / "careless.py").write_text(CARELESS_PLUGIN)
    cli.configure(SECURED)
    cli.env["SOME_API_KEY"] = "sk-very-secret"
    server = await cli.start("serve", "--listen", "127.0.0.1:0")
    address = (await cli.read_until(server.stdout, "listening on")).split()[-1]
    assert json.loads(await cli.read_until(server.stderr, "careless"))["message"] == "using *** and ***"

    refused = await cli("runs", "--server", address, "--tls-ca", "ca.pem", "--token", "an-old-one")
    assert (refused.code, "the bearer token is not valid; check --token" in refused.err) == (2, True)

    finishing, stuck = Gate(), Gate()
    model.script = [Reply("Finished.", hold=finishing), Reply("Stuck", hold=stuck)]
    command = await cli.start("run", "Hi", "--server", address, "--tls-ca", "ca.pem", "--token", "open-sesame")
    await finishing.reached()
    async with Client(address, token="open-sesame", tls=Tls(cli.folder / "ca.pem")) as client:
        await client.start("Hi")
    await stuck.reached()
    server.send_signal(signal.SIGTERM)
    await cli.read_until(server.stderr, "draining")
    finishing.open()
    assert (await cli.finish(command)).out == "Finished.\n"

    server.send_signal(signal.SIGINT)
    stopped = await cli.finish(server)
    assert (stopped.code, stopped.out) == (130, "")
    assert "stopping at once" in json.loads(stopped.err.splitlines()[-1])["message"]
