"""Each request is fitted to its model, so the strict fake refuses none of these."""

import json

import pytest

from tests.support.events import of, results
from tests.support.images import picture
from tests.support.pdfs import pdf
from turnwire import Document, Tier, tool
from turnwire.testing import Call, Reply

APIS = ("openai-chat", "openai-responses", "anthropic")
CLAUDE = "scripted:claude-opus-5-6"


def warnings(result):
    return [warning.message for warning in of(result.events, "warning")]


def with_schema(schema):
    """A tool `look` with this schema, as an MCP server might have."""

    async def look() -> str:
        return "seen"

    made = tool(look)
    made.definition.input_schema_json = json.dumps(schema)
    return made


@pytest.mark.parametrize("api", APIS)
async def test_a_tall_screenshot_is_shrunk_for_claude_and_the_log_keeps_it(serve, model, ask, api):
    client = (await serve(api=api)).client
    screenshot = tool(lambda: picture(200, 9000), name="screenshot")
    model.script = [Call("screenshot"), "I see.", "Yes."]
    result = await ask(client, model=CLAUDE, tools=[screenshot])
    later = await ask(client, model=CLAUDE, tools=[screenshot], session_id=result.session_id)
    assert [[image[:2] for image in request.images] for request in model.requests] == [[], [(44, 2000)], [(44, 2000)]]
    assert b"shrunk from 200 x 9000 to 44 x 2000 pixels" in model.requests[1].raw
    assert results(result.events)[0].content[0].image.data == picture(200, 9000).data
    assert (len(warnings(result)), warnings(later)) == (1, [])


@pytest.mark.parametrize(
    ("setting", "image", "sides"),
    [
        ("max_image_bytes = 20000", picture(300, 300, noisy=True), [(133, 133)]),
        ('image_types = ["image/png"]', picture(30, 20, "GIF"), [(30, 20)]),
        ("max_image_side = 100", picture(900, 300, "JPEG"), [(100, 33)]),
        ("takes_images = false", picture(), []),
    ],
    ids=["bytes", "type", "side", "none"],
)
async def test_the_config_overrides_a_profile(serve, model, ask, setting, image, sides):
    model.script = ["ok"]
    await ask((await serve(f'[models."scripted:m"]\n{setting}')).client, ["What is this?", image])
    [request] = model.requests
    assert [sent[:2] for sent in request.images] == sides
    assert all(sent.size_bytes <= 20000 for sent in request.images) and b"image/gif" not in request.raw
    assert ("An image is left out" in request.last_text) == (not sides)


async def test_too_many_images_leave_in_batches_so_the_prefix_seldom_changes(serve, model, ask):
    client = (await serve('[models."scripted:m"]\nmax_images = 6', api="anthropic")).client
    screenshot = tool(lambda n: picture(n + 1), name="screenshot")
    model.script = [*(Call("screenshot", {"n": n}) for n in range(11)), "done", "again"]
    result = await ask(client, tools=[screenshot])
    await ask(client, tools=[screenshot], session_id=result.session_id)
    assert [len(request.images) for request in model.requests] == [0, 1, 2, 3, 4, 5, 6, 3, 4, 5, 6, 3, 3]
    assert model.requests[-1].images[-1].width == 11
    sent = [request.body["messages"] for request in model.requests]
    assert [step for step in range(1, 13) if sent[step][: len(sent[step - 1])] != sent[step - 1]] == [7, 11]


@pytest.mark.parametrize("setting", ["takes_pdfs = false", "max_pdf_pages = 1", "max_media_bytes = 100"])
async def test_a_pdf_that_does_not_fit_goes_as_its_text(serve, model, ask, setting):
    model.script = ["ok"]
    await ask((await serve(f'[models."scripted:m"]\n{setting}')).client, [Document(pdf("Total 42", "Page two"))])
    assert not model.requests[0].documents and "Total 42" in model.requests[0].last_text


@pytest.mark.parametrize(
    ("api", "setting", "files"), [("anthropic", "", 0), ("anthropic", "takes_pdfs = true", 1), ("openai-chat", "", 1)]
)
async def test_llama_cpp_gets_a_pdf_as_text_on_the_api_that_would_drop_it(serve, model, ask, api, setting, files):
    model.script = ["ok"]
    client = (await serve(f'{model.config("llamacpp", api)}[models."llamacpp:m"]\n{setting}')).client
    await ask(client, [Document(pdf("Total 42"))], model="llamacpp:m")
    [request] = model.requests
    assert (len(request.documents), "Total 42" in request.last_text) == (files, not files)


@pytest.mark.parametrize("effort", [None, "high"])
async def test_bound_thinking_outlives_other_tools_and_instructions(serve, model, ask, echo, effort):
    client = (await serve(api="anthropic")).client
    model.script = [Reply("One.", thinking="Hmm."), "Two."]
    options = {"model": CLAUDE} | ({"reasoning_effort": effort} if effort else {})
    first = await ask(client, **options)
    second = await ask(client, session_id=first.session_id, tools=[echo], instructions="Be brief.", **options)
    assert second.text == "Two." and model.requests[1].messages[1].thinking == "Hmm."


async def test_call_ids_go_back_as_issued_unless_repeated_and_reasoning_with_them(client, model, ask, echo):
    calls = [Call("echo", {"text": text}, id=f"functions.echo:{n}") for text, n in (("a", 0), ("b", 1), ("c", 0))]
    model.script = [*(Reply(calls=[call], thinking="Next.") for call in calls), "done", "other"]
    result = await ask(client, tools=[echo])
    await ask(client, session_id=result.session_id, model="scripted:other")
    ours = [started.call_id for started in of(result.events, "tool_started")]
    ids, foreign = ([each.call_id for each in request.messages if each.call_id] for request in model.requests[-2:])
    assert (ids, foreign) == (["functions.echo:0", "functions.echo:1", ours[2]], ours)
    assert [each.thinking for each in model.requests[-2].messages if each.calls] == ["Next."] * 3


@pytest.mark.parametrize(
    ("api", "name", "asked", "used"),
    [
        ("openai-responses", "gpt-6.2-astra", "none", {"reasoning": {"effort": "low", "summary": "auto"}}),
        ("openai-chat", "gpt-5.2", "minimal", {"reasoning_effort": "low"}),
        ("openai-chat", "gpt-5.2", "max", {"reasoning_effort": "xhigh"}),
        ("openai-responses", "gpt-4o", "high", {"reasoning": None}),
        ("anthropic", "claude-fable-5-2", "none", {"output_config": {"effort": "low"}}),
    ],
)
async def test_an_effort_that_the_model_lacks_becomes_the_nearest(serve, model, ask, echo, api, name, asked, used):
    model.script = [Call("echo"), "ok"]
    result = await ask((await serve(api=api)).client, model=f"scripted:{name}", reasoning_effort=asked, tools=[echo])
    assert {key: model.requests[-1].body.get(key) for key in used} == used
    [warning] = warnings(result)
    assert f"does not take the reasoning_effort {asked!r}" in warning


@pytest.mark.parametrize(
    ("name", "as_message"), [("gpt-6.2-sol", True), ("gpt-6.3-astra", True), ("gpt-6-sol", True), ("gpt-5.5", False)]
)
async def test_instructions_go_where_the_model_caches_them(serve, model, ask, name, as_message):
    model.script = ["ok"]
    await ask((await serve(api="openai-responses")).client, model=f"scripted:{name}", instructions="Be brief.")
    [request] = model.requests
    assert "Be brief." in request.system
    assert (request.body["input"][0]["role"] == "developer") == ("instructions" not in request.body) == as_message


@pytest.mark.parametrize("api", APIS)
async def test_tools_in_extra_body_are_added(serve, model, ask, echo, api):
    extra = {
        "openai-chat": '{ type = "function", function = { name = "extra" } }',
        "openai-responses": '{ type = "function", name = "extra", parameters = { type = "object" } }',
        "anthropic": '{ name = "extra", input_schema = { type = "object" } }',
    }[api]
    model.script = ["ok"]
    client = (await serve(f'[models."scripted:m"]\nextra_body = {{ tools = [{extra}] }}', api=api)).client
    await ask(client, tools=[echo], builtin_tools=[])
    assert model.requests[0].tools == ["echo", "extra"]


async def test_a_guessed_window_no_price_and_a_shutdown_are_warned_of_once(serve, model, ask, caplog):
    caplog.set_level("INFO")
    client = (await serve(f'[providers.openai]\nbase_url = "{model.base_url}"\napi_keys = []')).client
    model.script = lambda _: "ok"
    first = await ask(client, model="openai:unheard-of")
    window, price = warnings(first)
    assert "guessed to be 128,000" in window and "no price" in price
    assert warnings(await ask(client, model="openai:unheard-of", session_id=first.session_id)) == []
    assert caplog.text.count(window) == 1
    assert "2026-12-11" in warnings(await ask(client, model="openai:gpt-5-mini"))[-1]
    assert warnings(await ask(client)) == [] and "scripted:m has no price" in caplog.text


ODD_SCHEMA = {
    "$schema": "http://json-schema.org/draft-04/schema#",
    "type": "object",
    "required": ["$top"],
    "definitions": {"count": {"type": "integer", "minimum": 0, "exclusiveMinimum": True}},
    "properties": {
        "$top": {"$ref": "#/definitions/count"},
        "tags": {"type": "array"},
        "pair": {"type": "array", "items": [{"type": "object", "properties": {"a b": {"type": "integer"}}}]},
    },
}


@pytest.mark.parametrize("api", APIS)
async def test_an_odd_schema_is_adapted_and_calls_are_checked_against_the_original(serve, model, ask, api):
    def script(request):
        properties = request.schemas["look"]["properties"]
        [top] = (name for name in properties if "top" in name)
        [inner] = properties["pair"]["prefixItems"][0]["properties"]
        return Call("look", {top: request.step, "pair": [{inner: 1}]}) if request.step < 2 else "done"

    model.script = script
    result = await ask((await serve(api=api)).client, tools=[with_schema(ODD_SCHEMA)])
    assert [ended.invalid for ended in of(result.events, "tool_ended")] == [True, False]
    assert json.loads(of(result.events, "tool_started")[1].arguments_json) == {"$top": 1, "pair": [{"a b": 1}]}


@pytest.mark.parametrize(("name", "escaped"), [("Page<Order>", "Page%3COrder%3E"), ("shop/Page", "shop~1Page")])
async def test_a_schema_whose_root_is_an_escaped_reference_shows_its_properties(client, model, ask, name, escaped):
    page = {"type": "object", "properties": {"cursor": {"type": "string"}}, "required": ["cursor"]}
    model.script = ["done"]
    await ask(client, tools=[with_schema({"$ref": f"#/$defs/{escaped}", "$defs": {name: page}})])
    shown = model.requests[0].schemas["look"]
    assert "cursor" in shown["properties"] and shown["required"] == ["cursor"]


async def test_an_object_sent_as_a_string_is_decoded_before_approval(client, model):
    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def pay(order: dict[str, int], memo: str) -> str:
        return "paid"

    model.script = [Call("pay", {"order": '{"cents": 12345678901234567890123}', "memo": "{}"}), "done"]
    async for event in await client.run("go", tools=[pay]):
        if event.HasField("approval_requested"):
            break
    assert event.approval_requested.arguments_json == '{"order":{"cents":12345678901234567890123},"memo":"{}"}'


@pytest.mark.parametrize(("preset", "name"), [("gemini", "gemini-3.5-flash"), ("openrouter", "openai/gpt-5.5")])
async def test_a_pdf_goes_as_a_file_in_the_form_that_its_provider_takes(as_preset, model, ask, preset, name):
    bill = Document(pdf("Total: 12"), name="bill.pdf")
    model.script = [Call("fetch"), "Twelve, twice."]
    await ask(await as_preset(preset), ["How much?", bill], model=f"p:{name}", tools=[tool(lambda: bill, name="fetch")])
    assert ([each.data for each in model.requests[-1].documents], model.rejections) == ([bill.data] * 2, [])
