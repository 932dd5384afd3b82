"""What a chat's page is told of an approval, and of one that it may not decide."""

import pytest

from tests.api.http.test_chat import AG_UI, CHAT, approvals, as_user, chunks
from tests.api.http.test_chat_answers import BOTH, FIRST, SECOND, SHOP, body, deciding, said
from tests.support.mail import EVIL, READ, RULE, SEND, PreviewedMail
from tests.support.web import signed
from turnwire import Client

ANN = as_user("ann", "run approve")


def asked_in(response):
    """The details of each approval that the page is asked for."""
    assert response.status_code == 200, response.text
    sent = chunks(response.text)
    interrupts = [each for chunk in sent for each in chunk.get("outcome", {}).get("interrupts", ())]
    details = [each["metadata"] for each in interrupts]
    return details + [each["approvalDescriptor"] for each in sent if "approvalDescriptor" in each]


def approving(path, approval):
    both = deciding(path, (approval, True))
    return both | {"messages": both["messages"][:-1]}


async def mailing(web, extra=""):
    service, mail = await web(SHOP + "\n" + extra, token="shop"), PreviewedMail()
    await service.client.host("shop", mail.tools).start()
    return service, mail


@BOTH
async def test_a_page_is_shown_origins_and_both_previews(web, model, path):
    (service, mail), model.script = await mailing(web, RULE), [READ, SEND, "Sent."]
    [first] = asked_in(await service.http.post(path, json=body(path, FIRST), headers=ANN))
    planted = {"argument": "to[0]", "value": EVIL, "source": "result", "toolName": "read_inbox", "userSaid": False}
    assert (first["cause"], first["origins"]) == ("rule", [planted])
    mail.preview = "To Eve."
    yes = approving(path, *await approvals(service.client))
    for _ in range(2):  # The old yes does not answer the new question.
        response = await service.http.post(path, json=yes, headers=ANN)
        [again] = asked_in(response)
        assert (again["cause"], again["earlierPreview"], again["preview"]) == ("preview_changed", "To Ann.", "To Eve.")
    assert (mail.sent, r"Was: To Ann.\nNow: To Eve." in response.text) == ([], path == AG_UI)
    response = await service.http.post(path, json=approving(path, *await approvals(service.client)), headers=ANN)
    assert (said(response), mail.sent) == ("Sent.", [EVIL])


@pytest.mark.parametrize(
    ("path", "who", "query", "headers"),
    [
        (CHAT, 'approvers = ["shop"]', "", ANN),
        (AG_UI, "distinct_approver = true", "", ANN),
        (CHAT, "distinct_approver = true", "?user_key=ann", None),
        (AG_UI, "distinct_approver = true", "", None),
    ],
    ids=["not named", "began it", "relayed", "staff"],
)
async def test_a_page_that_a_rule_shuts_out_waits_for_someone_else(web, model, path, who, query, headers):
    (service, mail), model.script = await mailing(web, RULE + who), [SEND, "Not yet."]
    assert asked_in(await service.http.post(path + query, json=body(path, FIRST), headers=headers)) == []
    assert said(await service.http.post(path + query, json=body(path, FIRST, SECOND), headers=headers)) == "Not yet."
    assert ([list(each.said_since) for each in await approvals(service.client)], mail.sent) == ([["thanks"]], [])


async def test_an_end_user_learns_that_they_may_not_decide_and_not_who_may(web, model):
    (service, _), model.script = await mailing(web, RULE + 'approvers = ["shop"]'), [READ, SEND]
    async with Client(service.address, token=signed("ann", "run approve")) as ann:
        [asked] = (await ann.ask("mail", agent="help")).pending_approvals
    assert asked.excluded_approver == "jwt:ann"
    assert not any((asked.approvers, asked.broken_rules, asked.origins, asked.reason, asked.preview))
