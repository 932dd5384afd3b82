"""What the rehearsal's tests share: a shop, and a model that makes the calls that it is told to, one in each step."""

import json
import re

from turnwire import OutcomeUnknown, Tier, ToolError, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply, Usage
from turnwire_server.util.wording import word

PRICES = '[models."scripted:m"]\ninput_price = 10\noutput_price = 10\n'
"""A reply of `script` costs a cent."""
_STEP = re.compile(r"call (\w+) (\{.*)")


def step(name="pay", **arguments):
    return f"call {name} {json.dumps(arguments)}\n"


def swap(old, new):
    """Instructions under which `script` reads the user's words otherwise."""
    return f"swap {json.dumps([old, new])}"


def script(request):
    told = (at for at, each in enumerate(request.messages) if each.role == "user" and _STEP.search(each.text))
    last = max(told, default=0)
    said = request.messages[last].text
    for pair in re.findall(r"^swap (.*)", request.system, re.MULTILINE):
        said = said.replace(*json.loads(pair))
    calls = _STEP.findall(said)
    done = sum(each.role == "assistant" for each in request.messages[last:])
    if done < len(calls):
        return Reply(calls=[Call(*calls[done])], usage=Usage(900, 100))
    return Reply(f"Done: {request.results[-1] if request.results else said}", usage=Usage(900, 100))


class Shop:
    def __init__(self, **pay_options):
        self.calls = []

        @tool(tier=Tier.READ_ONLY)
        async def look(order: int) -> str:
            self.calls.append(("look", order))
            return f"order {order}, as of call {len(self.calls)}"

        @tool(**pay_options)
        async def pay(cents: int, order: int = 0) -> str:
            self.calls.append(("pay", cents))
            if cents == 13:
                raise ToolError("declined")
            if cents == 14:
                raise RuntimeError("broken")
            if cents == 15:
                raise OutcomeUnknown("the line went dead")
            return f"paid {cents}, as call {len(self.calls)}"

        self.tools = [look, pay]


async def open_shop(client, model, *, host=None, agent=None, **pay_options):
    """With the stored agent "support"."""
    model.script, shop = script, Shop(**pay_options)
    shop.host = client.host("shop", shop.tools, **(host or {}))
    await shop.host.start()
    await client.put_agent("support", toolsets=["shop"], **(agent or {}))
    return shop


async def draft(client, instructions="", **options):
    version = await client.put_agent(
        "support", instructions=instructions, publish=False, **{"toolsets": ["shop"]} | options
    )
    return f"support@{version.version}"


def gist(case):
    """Its outcome, and then each write that differs."""
    writes = [
        (word(pb.WriteChange, each.change), each.tool_name, each.real_arguments, each.rehearsed_arguments)
        for each in case.writes
    ]
    return [word(pb.RehearsalOutcome, case.outcome), *(" ".join(filter(None, each)) for each in writes)]


async def assert_same(client, model, runs, agent="support"):
    """The model is shown just what it was shown the first time, but for the ids of calls."""

    def shown(requests):
        texts = ([each.system, *each.tools, *(message.text for message in each.messages)] for each in requests)
        return sorted(re.sub(r"call_\w+", "", repr(each)) for each in texts)

    real = list(model.requests)
    report = await client.rehearse(agent)
    assert [(gist(each), each.reason) for each in report.cases] == [(["same"], "")] * runs, report
    again, first = shown(model.requests[len(real) :]), shown(real)
    assert again == first, (again, first)
    for case in report.cases:
        assert case.rehearsed == case.real, case
    return report
