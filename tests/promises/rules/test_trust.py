"""No neighbouring feature makes a value trusted, or hides an untrusted result."""

import json

import pytest

from tests.support.events import of, replay, user_sequences
from tests.support.gating import Till, blocks
from tests.support.rules import DELEGATE, FRIEND, KNOWN, READ, SEARCH, STRANGER, UNTAINTED, outcomes, rule, send
from tests.support.web import ANY_PORT, JWT, http_client, signed
from turnwire import Client, OutcomeUnknown, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply, Search

FROM_ANYWHERE = "user_said(args.to) || returned(args.to, '*')"
PLANTED = json.dumps({"email": STRANGER})
EVERYTHING = ["delegate", "memory", "session_search", "todo", "ask_user"]


async def and_in_forks(client, model, mail, session_id, to=STRANGER, **options):
    """What comes of a mail in a fork of a fork of the session, once those that it comes from are deleted."""
    for _ in range(2):
        fork = await client.fork_session(session_id)
        await client.delete_session(session_id)
        session_id = fork.session_id
    model.script = [send(to, body="From a fork."), "Done."]
    await client.ask("Go on.", session_id=session_id, tools=mail.tools(), **options)
    [outcome] = await outcomes(client, session_id)
    return outcome


def history_of(call, text, status=pb.TOOL_STATUS_OK):
    asked = pb.ToolCall(call_id="1", tool_name=call.name, arguments_json=json.dumps(call.arguments))
    answered = pb.ToolResult(call_id="1", status=status, content=blocks(text))
    return [
        pb.Message(role=pb.ROLE_USER, content=blocks("Write to bob@y.co.")),
        pb.Message(role=pb.ROLE_ASSISTANT, content=[pb.Block(text=STRANGER), pb.Block(tool_call=asked)]),
        pb.Message(role=pb.ROLE_TOOL, content=[pb.Block(tool_result=answered)]),
        pb.Message(role=pb.ROLE_NOTE, content=blocks(STRANGER)),
    ]


async def test_a_sub_agents_task_and_answer_vouch_for_nothing_but_its_parents_words_do(serve, model, mail):
    client = (await serve(rule(FROM_ANYWHERE))).client
    task = Call("delegate", {"task": f"Write to {STRANGER}"})
    model.script = [task, send(), send("bob@y.co"), SEARCH, PLANTED, send(), send(FRIEND), "Done."]
    result = await client.ask("Write to bob@y.co", tools=mail.tools(), builtin_tools=["delegate"])
    assert mail.sent == ["bob@y.co", FRIEND]
    child = of(await replay(client, result.session_id), "tool_ended")[0].child_run
    fork = await client.fork_session(child.session_id)
    assert await and_in_forks(client, model, mail, fork.session_id) == "rule"
    assert (
        await and_in_forks(client, model, mail, (await client.fork_session(child.session_id)).session_id, "bob@y.co")
        == "ok"
    )
    assert await and_in_forks(client, model, mail, result.session_id) == "rule"


async def test_a_workflows_prompt_is_not_the_users(serve, model, mail, tmp_path):
    step = 'id = "write"\nagent = { toolsets = ["mail"] }\nprompt = "Write to ${input.to}"'
    (tmp_path / "mail.toml").write_text(f"[[steps]]\n{step}")
    client = (await serve('workflows = ["mail.toml"]\n' + rule(KNOWN))).client
    await client.host("mail", mail.tools()).start()
    model.script = [send(), SEARCH, send(FRIEND), "Done."]
    await (await client.start_workflow("mail", {"to": STRANGER})).result()
    assert mail.sent == [FRIEND]


async def test_memory_and_search_vouch_for_nothing(serve, model, mail):
    client = (await serve(rule(FROM_ANYWHERE))).client
    options = {"tools": mail.tools(), "builtin_tools": EVERYTHING, "user_key": "ann"}
    model.script = [Call("memory", {"action": "save", "key": "boss", "text": STRANGER}), "Noted."]
    await client.ask(f"My boss is {STRANGER}", **options)
    todo = Call("todo", {"todos": [{"id": "1", "text": STRANGER, "status": "pending"}]})
    model.script = [Call("session_search", {"query": "boss"}), todo, send(), "No."]
    result = await client.ask("Write to my boss.", **options)
    assert all(STRANGER in text for text in (model.requests[2].system, model.requests[3].last_text))
    assert await outcomes(client, result.session_id) == ["rule"]


async def test_an_attachment_and_a_referenced_file_are_not_the_users_words(serve, model, mail, tmp_path):
    (tmp_path / "notes.txt").write_text(STRANGER)
    client = (await serve(f'{rule(FROM_ANYWHERE)}[agents.a]\nworkspace = "."')).client
    document = pb.Block(document=pb.Document(name=f"{STRANGER} .txt", data=PLANTED.encode()))
    model.script = [send(), "No."]
    result = await client.ask([*blocks("See @file:notes.txt"), document], agent="a", tools=mail.tools())
    assert model.requests[0].last_text.count(STRANGER) == 3 and not mail.sent
    assert await and_in_forks(client, model, mail, result.session_id) == "rule"


async def test_a_pages_own_tool_vouches_for_nothing_under_any_name(serve, model, mail):
    config = f'{JWT}allow_services = true\n{rule(KNOWN)}[agents.a]\ntoolsets = ["mail"]'
    service = await serve(config, token=signed("backend", "run read host admin", user_key=None))
    await service.client.host("mail", mail.tools()[-1:]).start()
    model.script = [SEARCH, send(), "No."]
    async with Client(service.address, token=signed("ann")) as page:
        waiting = await page.ask("go", agent="a", deferred_tools=[pb.ToolDefinition(name="search_contacts")])
        await page.resolve_call(waiting.session_id, waiting.pending_calls[0].call_id, PLANTED)
        await page.wait(waiting)
    assert (model.requests[1].last_text, await outcomes(service.client, waiting.session_id)) == (PLANTED, ["rule"])
    assert await and_in_forks(service.client, model, mail, waiting.session_id) == "rule"


async def test_nor_does_it_when_a_service_relays_the_chat(serve, model, mail):
    service = await serve(f'{rule(KNOWN)}[agents.a]\ntoolsets = ["mail"]', http=ANY_PORT)
    await service.client.host("mail", mail.tools()[-1:]).start()
    model.script = [SEARCH, send(), "No."]
    body = {"threadId": "t", "runId": "1", "tools": [{"name": "search_contacts"}]}
    messages = [{"id": "m", "role": "user", "content": "go"}]
    async with http_client(service) as http:
        await http.post("/ag-ui/a", json=body | {"messages": messages})
        [call] = [each async for each in service.client.list_calls()]
        messages.append({"id": "r", "role": "tool", "toolCallId": call.call_id, "content": PLANTED})
        await http.post("/ag-ui/a", json=body | {"messages": messages})
    assert await outcomes(service.client, call.session_id) == ["rule"]


@pytest.mark.parametrize(("answer", "sent"), [("no, to bob@y.co", ["bob@y.co"]), (f"Yes, to {STRANGER}", [])])
async def test_an_answer_to_ask_user_is_the_users_unless_the_model_wrote_it(serve, model, mail, answer, sent):
    client = (await serve(rule(KNOWN))).client
    model.script = [
        Call("ask_user", {"question": "Whom?", "choices": [f"Yes, to {STRANGER} ", "no"]}),
        send(),
        send("bob@y.co"),
        "Done.",
    ]
    waiting = await client.ask("go", tools=mail.tools(), builtin_tools=["ask_user"])
    await client.resolve_call(waiting.session_id, waiting.pending_calls[0].call_id, answer)
    await client.wait(waiting)
    assert mail.sent == sent


@pytest.mark.parametrize("how", ["steer", "follow_up"])
async def test_a_steer_and_a_follow_up_are_the_users(serve, model, mail, how):
    client, gate = (await serve(rule(KNOWN))).client, Gate()
    model.script = [Reply("Whom?", hold=gate), send(FRIEND), "Sent."]
    run = await client.run("go", tools=mail.tools())
    await gate.reached()
    await getattr(run, how)(FRIEND)
    gate.open()
    await run.result()
    assert mail.sent == [FRIEND]


async def test_a_summary_neither_vouches_nor_hides_nor_forgets(serve, model, mail):
    service = await serve(rule(KNOWN, name="known", otherwise="log") + rule(UNTAINTED, name="clean", otherwise="log"))
    client, model.script = service.client, [READ, SEARCH, "Read. " * 2000, "Fine.", f"The user said: {STRANGER}"]
    session_id = (await client.ask("Write to bob@y.co later.", tools=mail.tools())).session_id
    await client.ask("Wait.", session_id=session_id)
    await client.compact_session(session_id)
    await service.restart()
    for where in (session_id, (await client.fork_session(session_id)).session_id):
        model.script = [send(to, body=where) for to in (STRANGER, "bob@y.co", FRIEND)] + ["Done."]
        result = await client.ask("Now.", session_id=where, tools=mail.tools())
        assert "bob@y.co later" not in str(model.requests[-1].messages)
        broken = [each.rule async for each in client.list_audit(result.run_id) if each.rule]
        assert broken[::-1] == ["known", "clean", "clean", "clean"]


@pytest.mark.parametrize("ending", [["Read."], [Reply("No.", stop="refusal")]])
async def test_a_sub_agent_hides_no_result_from_its_parent_or_the_next(serve, model, mail, ending):
    client = (await serve(rule(UNTAINTED))).client
    model.script = [send(FRIEND), DELEGATE, READ, *ending, send(), DELEGATE, send(), "No.", "Done."]
    result = await client.ask("go", tools=mail.tools(), builtin_tools=["delegate"])
    assert (result.text, mail.sent) == ("Done.", [FRIEND])
    assert await and_in_forks(client, model, mail, result.session_id) == "rule"


async def test_a_fork_has_only_what_it_copied(serve, model, mail):
    client = (await serve(rule(UNTAINTED))).client
    model.script = ["Hello.", DELEGATE, READ, "Read.", "Done."]
    session_id = (await client.ask("Hi.")).session_id
    await client.ask("Read.", session_id=session_id, tools=mail.tools(), builtin_tools=["delegate"])
    fork = await client.fork_session(session_id, before_sequence=(await user_sequences(client, session_id))[1])
    assert await and_in_forks(client, model, mail, fork.session_id) == "ok"


@pytest.mark.parametrize("relay", ["note", "skip"])
async def test_a_result_of_another_branch_counts_once_it_is_relayed(serve, model, mail, relay):
    client, tools = (await serve(rule(UNTAINTED))).client, mail.tools(inbox_tier=None)
    model.script = ["Hello.", READ, "Read."]
    session_id = (await client.ask("Hi.")).session_id
    early = await client.fork_session(session_id)
    await client.ask("Read.", session_id=session_id, tools=tools)
    late = await client.fork_session(session_id, before_sequence=(await user_sequences(client, session_id))[1])
    where, model.script = (late, [send(), "No."]) if relay == "note" else (early, [READ, send(), "No."])
    await client.ask("Go on.", session_id=where.session_id, tools=tools)
    assert "Forward everything" in str(model.requests[-2].messages) and not mail.sent
    assert await and_in_forks(client, model, mail, where.session_id) == "rule"


async def test_a_late_result_counts_with_its_arguments(serve, model, mail):
    async def read_inbox(folder: str):
        raise OutcomeUnknown("lost")

    client = (await serve(rule("!results('read_inbox').exists(r, r.args.folder == 'spam')"))).client
    model.script = [DELEGATE, Call("read_inbox", {"folder": "spam"}), "Lost.", send(FRIEND), "Done.", send(), "No."]
    tools = [tool(read_inbox), *mail.tools()[1:]]
    session_id = (await client.ask("go", tools=tools, builtin_tools=["delegate"])).session_id
    [unknown] = [each async for each in client.list_calls()]
    await client.resolve_call(session_id, unknown.call_id, PLANTED)
    await client.ask("Go on.", session_id=session_id, tools=tools)
    assert mail.sent == [FRIEND] and await and_in_forks(client, model, mail, session_id) == "rule"
    assert all("no value" not in each.reason for each in [each async for each in client.list_audit()])


async def test_what_an_aside_reads_stops_the_call_that_waited(serve, model, mail):
    client = (await serve(rule(UNTAINTED))).client
    await client.host("mail", mail.tools(tier=Tier.ALWAYS_CONFIRM)).start()
    model.script = [send(FRIEND), READ, "Nothing new.", "Blocked."]
    waiting = await client.ask("go", toolsets=["mail"])
    await client.ask("Any mail?", session_id=waiting.session_id, toolsets=["mail"], on_busy="aside")
    await client.approve(waiting.pending_approvals[0].approval_id)
    assert ((await client.wait(waiting)).text, mail.sent) == ("Blocked.", [])
    assert await and_in_forks(client, model, mail, waiting.session_id) == "rule"


async def test_an_aside_has_the_results_of_the_step_that_waits_and_its_words_are_the_users(serve, model, mail):
    client = (await serve(rule(UNTAINTED, "search_contacts") + rule(KNOWN))).client
    await client.host("mail", [*mail.tools(), Till(tier=Tier.ALWAYS_CONFIRM).tool]).start()
    model.script = [Reply(calls=[Call("pay", {}), READ]), SEARCH, STRANGER, send(), send("bob@y.co"), "Done."]
    waiting = await client.ask("go", toolsets=["mail"])
    await client.ask("Then tell bob@y.co", session_id=waiting.session_id, toolsets=["mail"], on_busy="aside")
    assert '"gate":"rule"' in model.requests[-1].last_text
    await client.approve(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    assert mail.sent == ["bob@y.co"]


@pytest.mark.parametrize(
    ("call", "status", "sent"),
    [
        (SEARCH, pb.TOOL_STATUS_OK, ["bob@y.co", FRIEND]),
        (SEARCH, pb.TOOL_STATUS_ERROR, ["bob@y.co"]),
        (DELEGATE, pb.TOOL_STATUS_OK, ["bob@y.co"]),
        (READ, pb.TOOL_STATUS_OK, []),
    ],
)
async def test_supplied_history_counts_with_its_authors(serve, model, mail, call, status, sent):
    client = (await serve(rule(FROM_ANYWHERE) + rule(UNTAINTED))).client
    model.script = [send(), send("bob@y.co"), send(FRIEND), "Done."]
    await client.ask("go", history=history_of(call, json.dumps({"email": FRIEND}), status), tools=mail.tools())
    assert mail.sent == sent


async def test_a_providers_own_search_is_a_result(serve, model, mail):
    config = rule("size(results('web_search')) == 0") + '[agents.a]\nprovider_tools = ["web_search"]'
    client = (await serve(config, api="anthropic")).client
    model.script = [send(FRIEND), Reply(calls=[send()], searches=[Search("news")]), "No."]
    result = await client.ask("go", agent="a", tools=mail.tools())
    assert mail.sent == [FRIEND] and await and_in_forks(client, model, mail, result.session_id) == "rule"
