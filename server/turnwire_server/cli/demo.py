"""`turnwire demo`: a refund agent, from prompt to receipt."""

import asyncio
import json
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from cyclopts import Parameter

from turnwire import Client, Deferred, Run, Tier, ToolError, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply, Request, ScriptedModel
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import embedded, load
from turnwire_server.cli.demo_shop import dry_run
from turnwire_server.cli.terminal import Exit, Style, show
from turnwire_server.cli.views import LiveView
from turnwire_server.session.content import is_skipped_repeat
from turnwire_server.session.waits import REPEAT_CAUSES
from turnwire_server.util.errors import ConfigError

PROMPT = "Look up order 7."
STEER = "It arrived broken. Refund 4250 cents on order 7."
REFUND = {"order_id": 7, "cents": 4250}
MAX_STEPS = 6
SECONDS_PER_CHUNK = 0.03


async def demo(
    *,
    model: Annotated[str | None, Parameter(metavar="PROVIDER:NAME")] = None,
    config: Path | None = None,
    console: bool = False,
    http: Annotated[str | None, Parameter(metavar="HOST:PORT")] = None,
) -> Exit:
    """See a whole run in a few seconds, with no key and no set-up.

    Parameters
    ----------
    model
        A real model to use in place of the scripted one.
    config
        A config that has this model's provider.
    console
        Open the console on a store full of runs instead, and stay up.
    http
        Where the console listens. The default is a free port on loopback.
    """
    if console:
        if model or config:
            raise ConfigError("--console uses a scripted model; for your own agents, use `turnwire serve --http`")
        from turnwire_server.cli.demo_console import serve_console

        await serve_console(http or "127.0.0.1:0")
    if http:
        raise ConfigError("--http needs --console")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="turnwire-demo-")))
        if model:
            about = f"The model is {model}."
        elif config:
            raise ConfigError("--config is for finding a real model, so it needs --model")
        else:
            about = "The model is scripted, so no key is needed. For a real one, add --model PROVIDER:NAME."
            model = "scripted:demo"
            config = folder / "turnwire.toml"
            scripted = stack.enter_context(ScriptedModel(_script, context_window=128_000))
            free = f'[models."{model}"]\ninput_price = 0\noutput_price = 0\n'
            config.write_text(scripted.config() + free, encoding="utf-8")
        # Only the models: the demo must not set off a user's plugins, rules or scheduler.
        given = load(config)
        settings = type(given)(providers=given.providers, models=given.models)
        async with embedded(settings, folder / "turnwire.db") as client:
            return await _refund_an_order(client, model, about)


async def _refund_an_order(client: Client, model: str, about: str) -> Exit:
    steered = asyncio.Event()
    paid: list[str] = []

    @tool(tier=Tier.READ_ONLY, intent=False)
    async def look_up_order(order_id: int) -> str:
        """Get an order's item and price."""
        await steered.wait()  # Holds the step open, so that the steer lands in mid-run however fast the model is.
        return "A blue teapot, 4250 cents, delivered." if order_id == 7 else "There is no such order."

    @tool(tier=Tier.ALWAYS_CONFIRM, once_per=["order_id"], preview=dry_run, intent=False)
    async def refund(order_id: int, cents: int) -> Deferred:
        """Refund an order."""
        if order_id != 7:
            raise ToolError(f"there is no order {order_id}")
        paid.append(f"Refunded {cents} cents on order {order_id}.")
        return Deferred()

    run = await client.run(
        PROMPT, model=model, tools=[look_up_order, refund], interrupt_mode="wait", max_steps=MAX_STEPS
    )
    show("Turnwire demo", "bold")
    show("A real gRPC server is running on a temporary database. The tools live in its client.")
    show(about)
    show(f"\n> {PROMPT}", "bold")
    view = _OnStdout()
    approvals: dict[str, pb.Approval] = {}
    async for event in run:
        view.show(event)
        if event.HasField("tool_dispatched") and not steered.is_set():
            view.explain("While the tool runs, the user has more to say, and steers the run.")
            await run.steer(STEER)
            steered.set()
        elif event.HasField("approval_requested"):
            approvals[event.approval_requested.approval_id] = event.approval_requested
        elif event.HasField("run_suspended"):
            await _decide(run, view, approvals[event.run_suspended.approval_ids[0]])
        elif is_skipped_repeat(event.tool_ended.result):
            view.explain("The model asked again. The server answered from its ledger, and troubled nobody.")
        elif event.HasField("run_waiting"):
            view.explain("The bank may take hours, and no process waits for it. The demo gives its answer now.")
            await run.resolve_call(event.run_waiting.call_ids[0], paid[0])
    receipt = (await run.result()).receipt
    if receipt.stop_reason == pb.STOP_REASON_LOOP_DETECTED:
        view.explain("This model would not stop asking, so the server ended the run.")
    if receipt.stop_reason != pb.STOP_REASON_COMPLETED:
        return Exit.FAILED
    if not paid:
        view.explain("This model never called the refund tool, so there was nothing to approve.")
    show('\nNext: turnwire run "What is 17 times 23?" --tools calculator --model PROVIDER:NAME')
    show("Or see the console: turnwire demo --console")
    return Exit.OK


async def _decide(run: Run, view: "_OnStdout", approval: pb.Approval) -> None:
    """Plays the manager, who looks at what is asked."""
    if approval.cause in REPEAT_CAUSES:
        view.explain("The ledger has a refund of this order. Only a person may allow another, so the demo denies it.")
        await run.deny(approval.approval_id, "it is already refunded; tell the user so", approver="demo")
    elif json.loads(approval.arguments_json) != REFUND:
        view.explain("That is not what the order cost. The demo corrects the call as it approves it.")
        await run.approve(approval.approval_id, arguments=REFUND, approver="demo")
    else:
        view.explain(
            "The run now waits on disk, and would outlive a restart. The amount is right, so the demo approves."
        )
        await run.approve(approval.approval_id, approver="demo")


class _OnStdout(LiveView):
    """A view that prints everything on stdout, with the demo's explanations between."""

    def tell(self, text: str, style: Style = "dim") -> None:
        self.finish_line()
        show(text, style)

    def explain(self, text: str) -> None:
        self.tell(f"\n# {text}")

    def end(self, receipt: pb.Receipt) -> None:
        self.tell("\nReceipt", "bold")
        outcome, style = formatting.outcome(receipt)
        show(f"  {outcome}", style)
        show(f"  {formatting.spending(receipt)}")
        show(f"  tools used: {', '.join(receipt.coverage.tools_invoked) or 'none'}")


def _script(request: Request) -> Reply:
    """The demo's model. Each answer depends on what the server really sent."""
    if not request.results:
        text = "Let me find that order."
        calls = [Call("look_up_order", {"order_id": 7})]
    elif STEER in request.last_text:
        text = "I am sorry about the teapot. I will refund it."
        calls = [Call("refund", REFUND)]
    elif request.last_text.startswith("Refunded"):
        text = "Let me make sure of that."
        calls = [Call("refund", REFUND)]
    else:
        text = f"{request.results[-1].splitlines()[-1]} Is there anything else that I can do?"
        calls = []
    return Reply(text, calls, delay=SECONDS_PER_CHUNK)
