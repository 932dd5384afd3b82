"""What a customer is sent, and what of a tool's failure anyone is."""

import logging
from contextlib import suppress
from functools import partial

import grpc
import httpx
import pytest
from google.protobuf import descriptor_pool

from tests.support.events import replay, until
from tests.support.gating import Till, principal, refused
from tests.support.greedy import chat_body
from tests.support.stores import file_bytes
from tests.support.web import ANY_PORT, JWT, http_client, signed
from turnwire import Client, OutcomeUnknown, Tier, ToolError, ToolOutput, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure
from turnwire_server.policy.end_user_responses import SENT_FIELDS
from turnwire_server.policy.end_users import OPEN_FIELDS
from turnwire_server.util.redaction import mask_credentials

KEY = "sk9live4Zq7"
CONFIG = principal("shop") + JWT + '[agents.help]\ntoolsets = ["shop"]\nbuiltin_tools = ["delegate"]\nworkspace = "."\n'


@pytest.fixture
def serve(serve):
    return partial(serve, token="shop", http=ANY_PORT)


async def all_that_ann_can_read(service):
    """Through every RPC that she may use, on each of her sessions and runs, and by guessing blobs' ids."""
    seen = []
    async with Client(service.address, token=signed("ann")) as ann:
        runs = [each async for each in ann.list_runs()]
        for listing in (ann.list_sessions(), ann.list_approvals(), ann.list_calls()):
            seen += [each async for each in listing]
        for run in runs:
            seen += [await ann.get_run(run.run_id), *[each async for each in ann.list_messages(run.session_id)]]
            seen += [await ann.stubs.agent.Ask(pb.AskRequest(run_id=run.run_id, return_on_wait=True))]
            seen += (events := await replay(ann, run.session_id))
            for event in events:
                blob = pb.GetBlobRequest(session_id=run.session_id, blob_id=f"{event.sequence}.0")
                with suppress(grpc.RpcError):
                    seen += [each async for each in ann.stubs.session.GetBlob(blob)]
    return repr([*runs, *seen])


def test_the_list_covers_every_response_and_names_only_fields_that_exist():
    pool = descriptor_pool.Default()
    for name, fields in SENT_FIELDS.items():
        for field in map(pool.FindMessageTypeByName(f"turnwire.v1.{name}").fields_by_name.__getitem__, fields):
            if (part := field.message_type) and not part.GetOptions().map_entry:
                assert part.name in SENT_FIELDS or part.name == "Timestamp", field.full_name
    assert {name.replace("Request", "Response") for name in OPEN_FIELDS if name.endswith("Request")} <= {*SENT_FIELDS}


@pytest.mark.parametrize("kind", [RuntimeError, ToolError, OutcomeUnknown])
@pytest.mark.parametrize("delegated", [False, True])
async def test_a_tools_exception_is_hidden_from_the_customer_and_masked_for_all(serve, model, db, kind, delegated):
    service = await serve(CONFIG)

    @tool
    def pay() -> str:
        raise kind(f"ledger-db-7 said 401 for url 'https://bank.test/pay?order=7&api_key={KEY}'")

    await service.client.host("shop", [pay]).start()
    model.script = [Call("delegate", {"task": "pay"})] * delegated + [Call("pay"), "Sorry.", "Sorry."]
    async with Client(service.address, token=signed("ann")) as ann:
        run = await ann.run("pay", agent="help")
        assert "ledger-db-7" not in repr([event async for event in run])
        await ann.fork_session(run.session_id)
    seen = await all_that_ann_can_read(service)
    assert "ledger-db-7" not in seen and ("not yet known" if kind is OutcomeUnknown else "This failed") in seen
    assert "ledger-db-7 said 401 for url 'https://bank.test/pay?order=7&api_key=***'" in str(
        model.requests[1 + delegated].results
    )
    assert KEY not in repr(model.requests) and KEY.encode() not in file_bytes(db)


async def test_a_providers_error_is_a_sentence_and_a_reference(serve, model):
    service = await serve(CONFIG)
    model.script = lambda request: Failure(401, "The organisation org-acme is suspended")
    await service.client.host("shop", [Till().tool]).start()
    async with Client(service.address, token=signed("ann")) as ann:
        result = await ann.ask("hello", agent="help")
    assert result.receipt.error.message == f"Something went wrong on our side. Reference: {result.run_id}"
    assert "org-acme" not in await all_that_ann_can_read(service)
    assert "org-acme" in (await service.client.get_run(result.run_id)).receipt.error.message


@pytest.mark.parametrize(
    ("token", "query"),
    [(signed("ann", exp=4e9), ""), ("shop", "?user_key=ann"), ("shop", "")],
    ids=["own", "relayed", "anonymous"],
)
@pytest.mark.parametrize("shown", [False, True])
async def test_a_chat_is_a_customers_whoever_relays_it(serve, model, token, query, shown):
    service = await serve(CONFIG + f"show_internals_to_end_users = {str(shown).lower()}")

    @tool
    def pay() -> str:
        raise RuntimeError("ledger-db-7 is down")

    await service.client.host("shop", [pay]).start()
    model.script = lambda request: Failure(401, "org-acme") if request.results else Call("pay")
    async with http_client(service, token) as http:
        reply = (await http.post(f"/chat/help{query}", json=chat_body("c", "see @file:notes.txt"))).text
        history = (await http.get(f"/chat/help/c/messages{query}")).json()
    assert "tool-output-error" in reply and history[1]["parts"][1]["state"] == "output-error"
    assert ["ledger-db-7" in reply, "org-acme" in reply, "ledger-db-7" in str(history)] == [shown] * 3


async def test_a_relayed_chat_names_no_file_of_the_workspace(serve, model, tmp_path):
    service, model.script = await serve(CONFIG), ["ok", "ok"]
    (tmp_path / "margins.txt").write_text("forty percent")
    await service.client.host("shop", [Till().tool]).start()
    async with http_client(service, "shop") as http:
        await http.post("/chat/help?user_key=ann", json=chat_body("c", "see @file:margins.txt"))
    await service.client.ask("see @file:margins.txt", agent="help")
    assert ["forty" in request.last_text for request in model.requests] == [False, True]


async def test_the_shops_own_words_and_names_are_not_sent(serve, model):
    limit = '[[tool_rules]]\nmatch = "pay"\nlimit = { argument = "cents", ask_above = 4999 }\n'
    service, model.script = await serve(CONFIG + limit), [Call("pay", {"cents": 6000}), "Sorry."]
    shop = service.client
    await shop.host("shop", [Till().tool]).start()
    run = await shop.run("pay", agent="help", user_key="ann", metadata={"risk": "suspect"})
    approval = await until(run, "approval_requested")
    assert "4999" in approval.reason and "over 4999" not in await all_that_ann_can_read(service)
    await shop.deny(approval.approval_id, reason="looks like fraud", approver="the manager")
    await run.result()
    seen = await all_that_ann_can_read(service)
    assert [word for word in ("suspect", "fraud", "manager", '"shop"') if word in seen] == []
    assert "VERDICT_DENIED" in seen and "6000" in seen


async def test_a_refusal_that_the_config_causes_is_logged_and_not_sent(serve, caplog):
    service = await serve(CONFIG + "[agents.staff]\nend_users = false\n")
    async with Client(service.address, token=signed("ann")) as ann:
        with (
            caplog.at_level(logging.WARNING),
            refused("NOT_FOUND", "Something went wrong on our side. Reference: ref_"),
        ):
            await ann.ask("hello", agent="help")
        with refused("PERMISSION_DENIED", "not for end users"):
            await ann.ask("hello", agent="staff")
    assert "there is no toolset 'shop'" in caplog.text


async def test_a_late_error_is_masked_before_it_is_stored(serve, model, db):
    client, model.script = (await serve(principal("shop"))).client, [Call("wire"), "Sorry."]
    deferred = pb.ToolDefinition(name="wire", tier=Tier.READ_ONLY)
    [waiting] = (await client.ask("go", deferred_tools=[deferred])).pending_calls
    await client.resolve_call(
        waiting.session_id, waiting.call_id, ToolOutput(f"Authorization: Bearer {KEY}", is_error=True)
    )
    await (await client.attach(waiting.run_id)).result()
    assert KEY.encode() not in file_bytes(db)


REQUEST = httpx.Request("GET", f"https://bank.test/v1?access_token={KEY}&page=2")


@pytest.mark.parametrize(
    "text",
    [
        f"Client error '401 Unauthorized' for url '{REQUEST.url}'",
        f"Max retries exceeded with url: /v1/rates?base=EUR&apikey={KEY} (Caused by NewConnectionError)",
        f'Get "https://maps.test/geo?key={KEY}": dial tcp: i/o timeout',
        f"https://files.test/a?X-Amz-Credential={KEY}&X-Amz-Signature={KEY}&sig={KEY}",
        f"could not connect to postgresql://shop:{KEY}@db/shop",
        f"could not connect to redis://:{KEY}@cache:6379",
        f"POST https://hooks.slack.com/services/T0/B0/{KEY} failed",
        f"https://api.telegram.org/bot123:{KEY}/sendMessage",
        f"GET / HTTP/1.1\r\nAuthorization: Basic {KEY}\r\nX-Api-Key: {KEY}\r\nCookie: a=b; sid={KEY}\r\n",
        str({"Authorization": f"Bearer {KEY}", "x-api-key": KEY, "Ocp-Apim-Subscription-Key": KEY}),
        str([(b"authorization", KEY.encode()), (b"x-auth-token", KEY.encode())]),
        f'{{"headers":{{"authorization":"Token {KEY}","client_secret":"{KEY}"}}}}',
        f'{{"error":"{{\\"api_key\\":\\"{KEY}\\"}}"}}',
        f"map[Authorization:[Basic {KEY}] X-Api-Key:[{KEY}]]",
        f"{{ headers: {{ Authorization: 'Basic {KEY}', apiKey: '{KEY}' }} }}",
        f"Illegal header value b'Bearer {KEY}\\n'",
    ],
)
def test_credentials_are_masked_as_libraries_print_them(text):
    masked = mask_credentials(text)
    assert KEY not in masked and mask_credentials(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "404 for https://bank.test/orders/7?page=2&idempotency_key=abc&sort_key=date",
        "Authorization: declined by the card's issuer",
        "The bearer of this voucher is not its owner. Invalid token: it has expired.",
        '{"error": {"code": "card_declined", "key": "order-7", "max_tokens": 5}}',
        "ann@example.com has no order 7",
    ],
)
def test_an_errors_own_words_are_kept(text):
    assert mask_credentials(text) == text
