"""A refund agent. Each large payment waits until someone approves it, from any process and after any restart.

python agent.py --model PROVIDER:NAME
"""

import argparse
import asyncio
import os
from functools import partial
from pathlib import Path

from ledger import Ledger

from turnwire import Approval, Client, TurnwireError, text_of

REQUEST = "Order 7 arrived broken. Refund 4250 cents."


def leave_to_a_person(server: str, approval: Approval) -> None:
    print(f"Waiting for approval: {approval.preview}")
    for said in approval.said_since:
        print(f"  The user has since said {said!r}")
    for earlier in approval.earlier_effects:
        print(f"  It may repeat {earlier.call_id}: {earlier.result_text or 'its outcome is unknown'}")
    print(f"  turnwire approvals approve {approval.approval_id} --server {server}")
    print("  To pay another amount, add --arguments with the JSON. It asked for", approval.arguments_json, flush=True)


async def main(request: str, server: str, model: str | None, ledger: Path, attach: str | None) -> None:
    books = Ledger(ledger)
    options = {"tools": [books.look_up_order, books.refund], "on_approval": partial(leave_to_a_person, server)}
    async with Client(server, token=os.environ.get("TURNWIRE_TOKEN")) as client:
        if attach:
            run = await client.attach(attach, **options)
        else:
            run = await client.run(request, agent="refunds", model=model, **options)
        print(f"If this program stops, go on with --attach {run.run_id}", flush=True)
        async for event in run:
            if event.HasField("tool_ended"):
                called = event.tool_ended.result
                print(f"[{called.tool_name}: {text_of(called.content)}]", flush=True)
        result = await run.result()
    print(result.text)
    result.raise_for_failure()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("request", nargs="?", default=REQUEST)
    parser.add_argument("--server", default=os.environ.get("TURNWIRE_SERVER", "127.0.0.1:7420"))
    parser.add_argument("--model", default=os.environ.get("TURNWIRE_MODEL"), help="PROVIDER:NAME")
    parser.add_argument("--ledger", type=Path, default=Path("ledger.db"))
    parser.add_argument("--attach", metavar="RUN", help="serve the tools of a run that was left waiting")
    try:
        asyncio.run(main(**vars(parser.parse_args())))
    except TurnwireError as error:
        raise SystemExit(error.message) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
