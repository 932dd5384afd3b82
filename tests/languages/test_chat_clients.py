"""The chat endpoints, with the real `ai` 6 and 7 and `@ag-ui/client`. chat/page.mjs stands in for the page."""

import asyncio
import json
import re
import shutil
from base64 import b64encode
from pathlib import Path

import pytest

from tests.languages import toolchains
from tests.promises.credentials.crm import config, sign_in
from tests.support.gating import Till, principal
from tests.support.mail import EVIL, RULE, SEND, PreviewedMail
from tests.support.servers import write_config
from tests.support.web import ANY_PORT, JWT, signed
from turnwire import Client, Tier
from turnwire.testing import Call, Failure, Gate, Reply, Search

pytestmark = [pytest.mark.languages, pytest.mark.timeout(300)]

CONFIG = principal("shop") + JWT + "[retries]\nfirst_execution_wait = 0.01\n[timeouts]\nlease = 1\n[agents.help]\n"
ORDER = 9007199254740993  # The first integer that a double cannot hold.
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    toolchains.need("node", "npm", remedy="install Node.js 20.11 or newer")
    folder = shutil.copytree(Path(__file__).parent / "chat", tmp_path_factory.mktemp("node") / "chat")
    toolchains.call(folder, "npm", "install", "--prefer-offline", "--no-audit", "--no-fund")
    return folder


class Page:
    def __init__(self, client, process):
        self.client, self._process, self.error = client, process, None

    async def open(self, server, chat_id="chat-1", scope="run approve", query=""):
        options = {"url": f"http://{server.http_address}", "id": chat_id, "token": signed("ann", scope), "query": query}
        await self.do("open", options)

    async def do(self, action, *args, until=None):
        """What the page shows once the action is over, or as soon as it shows the text `until`."""
        self._process.stdin.write(json.dumps({"action": action, "args": args, "until": until}).encode() + b"\n")
        async with asyncio.timeout(60):
            answer = json.loads(await self._process.stdout.readline())
        self.error = answer["error"]
        return [tuple(each) for each in answer["shown"]]


@pytest.fixture(params=["ai6", "ai7", "ag-ui"])
async def page(request, installed):
    process = await asyncio.create_subprocess_exec("node", installed / "page.mjs", request.param, stdin=-1, stdout=-1)
    yield Page(request.param, process)
    process.kill()
    await process.wait()


def texts(request):
    return [message.text for message in request.messages if message.role != "system"]


async def test_text_reasoning_files_and_an_error(serve, page, model):
    await page.open(await serve(CONFIG, api="anthropic", http=ANY_PORT))
    model.script = [
        Reply("Hello, 世界\u2028!\n\ndata: x", thinking="A greeting."),
        "A dot.",
        "Noted.",
        Failure(400, "no"),
    ]
    expected = [("user", "hi"), ("reasoning", "A greeting."), ("assistant", "Hello, 世界\u2028!\n\ndata: x")]
    assert await page.do("send", "hi") == expected
    shown = await page.do("send", "what is it?", {"type": "image/png", "name": "dot.png", "data": PNG})
    assert shown[3:] == [("file", "image/png"), ("user", "what is it?"), ("assistant", "A dot.")]
    assert model.requests[1].messages[-1].images == 1
    await page.do("send", "read it", {"type": "text/csv", "name": "a.csv", "data": b64encode(b"x,y\n1,2").decode()})
    assert "x,y\n1,2" in model.requests[2].last_text
    assert (page.error, (await page.do("send", "again"))[-1]) == (None, ("user", "again"))
    assert "Reference: run_" in page.error


async def test_an_approval_a_denial_and_a_tool_in_the_browser(serve, page, model):
    service = await serve(CONFIG + 'toolsets = ["shop"]', token="shop", http=ANY_PORT)
    await service.client.host("shop", [(till := Till(tier=Tier.ALWAYS_CONFIRM)).tool]).start()
    await page.open(service)
    model.script = [
        Reply("Paying.", calls=[Call("pay", {"cents": ORDER})]),
        Call("pay", {"cents": 2}),
        Call("locate"),
        "In Oslo.",
    ]
    exact = {"cents": str(ORDER)}
    assert await page.do("send", "pay") == [("user", "pay"), ("assistant", "Paying."), ("pay", exact, "asks")]
    assert (await page.do("decide", True))[2:] == [("pay", exact, "paid"), ("pay", {"cents": 2}, "asks")]
    assert (await page.do("decide", False, "Too much"))[1:] == [
        ("assistant", "Paying."),
        ("pay", exact, "paid"),
        ("pay", {"cents": 2}, "failed"),
        ("locate", {}, {"city": "Oslo"}),
        ("assistant", "In Oslo."),
    ]
    assert (till.paid, page.error, "Too much" in model.requests[2].last_text) == ([ORDER], None, True)
    assert json.loads(model.requests[3].last_text) == {"city": "Oslo"}


async def test_an_approval_and_a_message_that_come_together_both_count(serve, page, model):
    service = await serve(CONFIG + 'toolsets = ["shop"]', token="shop", http=ANY_PORT)
    await service.client.host("shop", [(till := Till(tier=Tier.ALWAYS_CONFIRM)).tool]).start()
    await page.open(service)
    replies = {"pay": Call("pay", {"cents": 5}), "thanks": "Welcome."}
    model.script = lambda request: replies[request.last_text]
    await page.do("send", "pay")
    shown = await page.do("decideAndSend", True, "thanks")
    expected = [("user", "pay"), ("pay", {"cents": 5}, "paid"), ("user", "thanks"), ("assistant", "Welcome.")]
    assert (shown[2:], page.error, till.paid) == (expected[2:], None, [5])
    assert (shown if page.client == "ag-ui" else await page.do("reload")) == expected


async def test_a_sub_agents_approval_shows_its_own_call(serve, page, model):
    service = await serve(CONFIG + 'toolsets = ["shop"]\nbuiltin_tools = ["delegate"]', token="shop", http=ANY_PORT)
    await service.client.host("shop", [(till := Till(tier=Tier.ALWAYS_CONFIRM)).tool]).start()
    await page.open(service)
    model.script = [Call("delegate", {"task": "pay"}), Call("pay", {"cents": 5}), "I paid.", "Done."]
    assert (await page.do("send", "pay"))[1:] == [("delegate", {"task": "pay"}, None), ("pay", {"cents": 5}, "asks")]
    if page.client != "ag-ui":  # The SDK's own test for sending waits for `delegate`, which has no result yet.
        await page.do("decide", True)
        shown = await page.do("submit")
    else:
        shown = await page.do("decide", True)
    assert (shown[1], shown[-1], till.paid) == (("delegate", {"task": "pay"}, "I paid."), ("assistant", "Done."), [5])


async def test_a_call_whose_preview_has_changed_asks_again(serve, page, model):
    service, mail = await serve(CONFIG + 'toolsets = ["shop"]', token="shop", http=ANY_PORT), PreviewedMail()
    await service.client.host("shop", mail.tools).start()
    await page.open(service)
    model.script = [SEND, "Sent."]
    asking = await page.do("send", "mail")
    mail.preview = "To Eve."
    assert (await page.do("decide", True), asking[-1][-1], mail.sent) == (asking, "asks", [])
    assert (await page.do("decide", True))[1:] == [("send", SEND.arguments, "sent"), ("assistant", "Sent.")]
    assert (mail.sent, page.error) == ([EVIL], None)


async def test_an_approved_call_that_then_needs_a_manager_waits_for_them(serve, page, model):
    config = CONFIG + 'toolsets = ["shop"]\n'
    service, mail = await serve(config, token="shop", http=ANY_PORT), PreviewedMail()
    await service.client.host("shop", mail.tools).start()
    await page.open(service)
    model.script = [SEND, "Sent."]
    await page.do("send", "mail")
    write_config(service.config.parent, model, config + RULE + 'approvers = ["shop"]')
    await service.restart()
    assert (await page.do("decide", True))[1:] == [("send", SEND.arguments, None)]
    [approval] = [each async for each in service.client.list_approvals()]
    await service.client.approve(approval.approval_id)
    assert (await page.do("resume"))[1:] == [("send", SEND.arguments, "sent"), ("assistant", "Sent.")]


async def test_a_customer_talks_while_a_manager_decides(serve, page, model):
    service = await serve(CONFIG + 'toolsets = ["shop"]', token="shop", http=ANY_PORT)
    shop = service.client
    await shop.host("shop", [(till := Till(tier=Tier.ALWAYS_CONFIRM)).tool]).start()
    await page.open(service, scope="run")
    model.script = [Call("pay", {"cents": 5}), "Not yet.", "Refunded."]
    await page.do("send", "pay")
    assert (await page.do("send", "any news?"))[2:] == [("user", "any news?"), ("assistant", "Not yet.")]
    [approval] = [each async for each in shop.list_approvals()]
    await shop.approve(approval.approval_id)
    aside, ending = [("user", "any news?"), ("assistant", "Not yet.")], [("assistant", "Refunded.")]
    rest = aside + ending if page.client == "ag-ui" else ending + aside  # The AI SDK has one message for each run.
    assert await page.do("resume") == [("user", "pay"), ("pay", {"cents": 5}, "paid"), *rest]
    assert (till.paid, page.error) == ([5], None)


@pytest.mark.parametrize("api", ["anthropic", "openai-responses"])
async def test_a_searchs_sources_are_shown_as_it_ends_and_after_a_reload(serve, page, model, api):
    await page.open(await serve(CONFIG + 'provider_tools = ["web_search"]', api=api, http=ANY_PORT), scope="run")
    rates = Search("euro", "https://bank.example/rates", "Rates")
    model.script = [Reply("It is 1.1.", searches=[rates, rates, Search("more", "javascript:void(0)//https://")])]
    sources = [] if page.client == "ag-ui" else [("source", rates.url, "Rates")]
    expected = [("user", "The rate?"), ("assistant", "It is 1.1."), *sources]
    assert await page.do("send", "The rate?") == expected
    assert (await page.do("reload"), page.error) == (expected, None)


@pytest.mark.parametrize(
    ("page", "protocol"), [("ai6", "newest"), ("ai7", "older"), ("ag-ui", "older")], indirect=["page"]
)
async def test_a_form_outlasts_a_reload_and_a_refused_answer(serve, page, model, shop, protocol):
    await page.open(
        await serve(CONFIG + 'mcp_servers = ["shop"]\n' + shop.config(protocol), http=ANY_PORT), scope="run"
    )
    model.script = lambda request: Call("order", {"item": "tea"}) if request.last_text == "tea" else request.last_text
    asking = await page.do("send", "tea")
    assert (asking[-1][0], asking[-1][1]["question"], await page.do("reload")) == ("ask_user", "About tea?", asking)
    await page.do("answer", {"boxes": "many"})
    assert "does not fit the form" in page.error
    ended = await page.do("answer", {"boxes": 2})
    assert (ended[-1], await page.do("reload")) == (("assistant", "accept"), ended)
    for first in ([], [("answer", {"boxes": "many"})]):
        for action in [("send", "tea"), *first]:
            await page.do(*action)
        assert ((await page.do("send", "no"))[-1], page.error) == (("assistant", "no"), None)
    await page.do("send", "tea")
    assert (await page.do("answer", None))[-1] == ("assistant", "decline")
    assert shop.orders == [("tea", {"boxes": 2, "speed": "slow"})]


async def test_a_sign_in_gives_way_to_a_message_and_has_a_new_link_after_a_reload(serve, page, model, crm):
    await page.open(await serve(config(crm, CONFIG + 'mcp_servers = ["crm"]'), http=ANY_PORT), scope="run")
    model.script = lambda request: Call("whoami") if request.last_text == "who" else request.last_text
    await page.do("send", "who")
    assert (await page.do("send", "no"))[-1] == ("assistant", "no")
    old, new = [(await page.do(*action))[-1][1]["url"] for action in (("send", "who"), ("reload",))]
    assert old != new
    await sign_in(new, "Ann")
    for action in (("answer", "ok"), ("reload",)):
        assert ((await page.do(*action))[-2:], page.error) == ([("whoami", {}, "Ann"), ("assistant", "Ann")], None)


async def test_edit_and_regenerate(serve, page, model):
    await page.open(await serve(CONFIG, http=ANY_PORT))
    model.script = ["A", "B", "B again", "C", "D"]
    await page.do("send", "one")
    await page.do("send", "two")
    first = [("user", "one"), ("assistant", "A")]
    assert await page.do("regenerate") == [*first, ("user", "two"), ("assistant", "B again")]
    assert await page.do("edit", "two", "three") == [*first, ("user", "three"), ("assistant", "C")]
    assert await page.do("edit", "one", "four") == [("user", "four"), ("assistant", "D")]
    assert list(map(texts, model.requests[2:])) == [["one", "A", "two"], ["one", "A", "three"], ["four"]]


async def test_a_reply_that_the_provider_cuts_is_withdrawn_and_a_reload_loses_nothing(serve, page, model):
    await page.open(await serve(CONFIG, http=ANY_PORT), query="?sdk=7" if page.client == "ai7" else "")
    cut, held = Gate(), Gate()
    model.script = [Reply("Half", thinking="Hm.", hold=cut, fault="cut"), "Whole.", Reply("Slow.", hold=held)]
    await page.do("send", "one", until="Half")
    cut.open()
    kept = [("reasoning", "Hm."), ("assistant", "Half")] if page.client == "ai6" else []  # It cannot withdraw.
    assert await page.do("wait") == [("user", "one"), *kept, ("assistant", "Whole.")]
    await page.do("send", "two", until="Slow.")
    await page.do("reload", until="Slow.")
    held.open()
    expected = [("user", "one"), ("assistant", "Whole."), ("user", "two"), ("assistant", "Slow.")]
    assert (await page.do("wait"), page.error, len(model.requests)) == (expected, None, 3)


@pytest.mark.parametrize("ends_first", [False, True])
async def test_a_server_killed_in_mid_reply_shows_no_text_twice(spawn, page, model, ends_first):
    server = await spawn(CONFIG + 'builtin_tools = ["calculator"]', http=ANY_PORT)
    await page.open(server)
    sum_ = Reply("Adding.", calls=[Call("calculator", {"expression": "1/0"})])
    model.script = [sum_, Reply("Half a rep", hold=Gate()), "The whole reply."]
    await page.do("send", "hi", until="Half a rep")
    await server.kill()
    await page.do("wait")
    assert page.error
    await server.start()
    if ends_first:
        async with Client(server.address, token="shop") as shop:
            [run] = [each async for each in shop.list_runs()]
            await (await shop.attach(run.run_id)).result()
    assert await page.do("resume") == [
        ("user", "hi"),
        ("assistant", "Adding."),
        ("calculator", {"expression": "1/0"}, "failed"),
        ("assistant", "The whole reply."),
    ]
    assert page.error is None


HOW_TO = Path(__file__).parents[2] / "docs/how-to/add-a-chat-ui.md"
AROUND_THE_HOW_TO = """
import { HttpAgent } from "@ag-ui/client";
import {
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
} from "ai7";
import { SignJWT } from "jose";

const customer = "ann";
const id = "chat-1";
const fetch = async (url, options) => (url === "/token" ? new Response(token) : globalThis.fetch(url, options));
const useChat = (options) => options; // React is left out, and its transport is driven below.
BLOCKS
console.log(agent.messages.at(-1).content);
const question = { id: "m1", role: "user", parts: [{ type: "text", text: "And the other?" }] };
const decided = { type: "tool-pay", state: "approval-responded", approval: { id: "a", approved: true } };
if (!chat.sendAutomaticallyWhen({ messages: [{ role: "assistant", parts: [decided] }] })) console.log("Not sent.");
const reply = await chat.transport.sendMessages({ chatId: "chat-2", messages: [question], trigger: "submit-message" });
for await (const chunk of reply) process.stdout.write(chunk.delta ?? "");
"""


async def test_the_how_tos_config_and_programs(serve, model, installed, monkeypatch):
    for name in ("JWT_SECRET", "SHOP_TOKEN", "MANAGER_TOKEN"):
        monkeypatch.setenv(name, name * 4)
    text = HOW_TO.read_text()
    service = await serve(re.search(r"(?s)```toml\n(.*?)```", text)[1], token="SHOP_TOKEN" * 4, http=ANY_PORT)
    await service.client.host("billing", [Till().tool]).start()
    model.script = ["It has shipped.", "So has that."]
    blocks = "".join(re.findall(r"(?s)```js\n(.*?)```", text))
    blocks = blocks.replace("https://agents.example.com", f"http://{service.http_address}")
    (installed / "how-to.mjs").write_text(AROUND_THE_HOW_TO.replace("BLOCKS", blocks))

    node = await asyncio.create_subprocess_exec("node", installed / "how-to.mjs", stdout=-1)
    assert (await node.communicate())[0].decode() == "It has shipped.\nSo has that."
