"""Each language's usual clients pay once, at a bank that pays and then fails, for a model that then tries again.

The tools, in payers/, declare nothing. Each takes its timeout as an argument, so that only a hang has a short one.
"""

import asyncio
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.languages.sdks import JAVA, MAVEN_ENV
from tests.languages.toolchains import call
from tests.support.bank import FAULTS, Bank
from tests.support.events import replay, results, statuses
from turnwire import v1 as pb
from turnwire.testing import Call

pytestmark = [pytest.mark.languages, pytest.mark.timeout(600)]

OUTCOMES = {
    "paid": (["ok"], []),
    "unknown": (["unknown"], [pb.APPROVAL_CAUSE_UNKNOWN_OUTCOME]),
    "in doubt": (["error in doubt", "skipped", "skipped"], []),
}
"""How the model's calls end, and why a person is then asked."""

UNKNOWN = dict.fromkeys(FAULTS, "unknown")
# These clients raise nothing for a status, and the tool's own error does not carry it.
NO_STATUS = UNKNOWN | {"500": "in doubt", "504": "in doubt"}
EXPECTED = {
    "python": {"stripe": UNKNOWN, "httpx": UNKNOWN, "requests": UNKNOWN, "aiohttp": UNKNOWN, "urllib": UNKNOWN},
    "typescript": {"stripe": UNKNOWN, "axios": UNKNOWN, "fetch": NO_STATUS, "fetch_and_abort": NO_STATUS},
    "go": {"stripe": UNKNOWN, "net_http": NO_STATUS},
    "java": {"stripe": UNKNOWN, "java_net_http": NO_STATUS, "okhttp": NO_STATUS},
}


def build_payer(language, checkout):
    """Returns the command that runs it, less the addresses."""
    source = Path(__file__).with_name("payers") / language
    if language == "python":
        return [sys.executable, source / "payer.py"]
    folder = shutil.copytree(source, checkout / "payer")
    sdk = checkout / "client" / language
    if language == "typescript":
        call(folder, "npm", "install", "--prefer-offline", "--no-audit", "--no-fund", sdk / "turnwire-0.1.0.tgz")
        return ["node", folder / "payer.js"]
    if language == "go":
        call(folder, "go", "build", "-mod=mod", "-o", "payer", ".")
        return [folder / "payer"]
    call(folder, "mvn", "-B", "dependency:copy-dependencies", **MAVEN_ENV)
    jars = f"{folder}/target/dependency/*:{sdk}/target/*:{sdk}/target/dependency/*"
    return [*JAVA, "-cp", jars, folder / "Payer.java"]


def script(request):
    tries, tool, arguments = json.loads(next(message.text for message in request.messages if message.role == "user"))
    return Call(tool, arguments) if request.step < tries else "That is all."


@pytest.mark.parametrize("language", EXPECTED)
async def test_the_bank_pays_once(language, sdk, serve, model):
    command = build_payer(language, sdk(language).checkout)
    model.script = script
    service = await serve()
    seen = {name: {} for name in EXPECTED[language]}

    async def refund(name, fault):
        charge = f"ch_{name}_{fault}"
        bank.faults[charge] = fault
        arguments = {"charge": charge, "timeout_ms": 1500 if fault == "hang" else 60_000}
        tries = 1 if fault == "none" else 3
        result = await service.client.ask(json.dumps([tries, f"with_{name}", arguments]), toolsets=["shop"])
        log = await replay(service.client, result.session_id)
        ends = [status + " in doubt" * each.in_doubt for status, each in zip(statuses(log), results(log), strict=True)]
        outcome = (ends, [approval.cause for approval in result.pending_approvals])
        seen[name][fault] = next((word for word in OUTCOMES if OUTCOMES[word] == outcome), (outcome, results(log)[0]))

    async with Bank() as bank:
        direct = os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        payer = await asyncio.create_subprocess_exec(
            *command, service.address, bank.url, stdin=-1, stdout=-1, env=direct
        )
        try:
            assert await payer.stdout.readline() == b"hosting\n"
            # The hang comes last, when no library is still loading.
            for faults in (["none", *(each for each in FAULTS if each != "hang")], ["hang"]):
                await asyncio.gather(*(refund(name, fault) for name in seen for fault in faults))
        finally:
            await payer.communicate(b"")

    assert dict(bank.payments) == dict.fromkeys(bank.faults, 1)
    assert seen == {name: {"none": "paid"} | expected for name, expected in EXPECTED[language].items()}
