"""What a company's staff do: python company.py COMPANY sign-up | edit TEXT | roll-back | ratings."""

import os
import sys

import tokens

from turnwire import SyncClient, TurnwireError


def sign_up(client: SyncClient) -> str:
    client.put_agent(
        "billing",
        extends="base",
        description="Refunds, and questions about what an order cost.",
        instructions="You are billing. After a refund, schedule a turn in three days to ask whether it arrived.",
        toolsets=["orders"],
        expected_version=0,
    )
    client.put_agent("triage", extends="base", instructions="You are triage.", builtin_tools=[], handoffs=["billing"])
    return "Signed up."


def edit(client: SyncClient, instructions: str) -> str:
    now = client.get_agent("triage")
    new = client.put_agent(
        "triage", agent=now.agent, extends=now.extends, instructions=instructions, expected_version=now.latest_version
    )
    return f"Version {new.version} is published."


def roll_back(client: SyncClient) -> str:
    now = client.get_agent("triage").version
    for earlier in client.list_agent_versions("triage"):
        if earlier.version < now and not earlier.draft:
            return f"Version {client.publish_agent('triage', earlier.version).version} is published."
    return "There is no earlier version."


def ratings(client: SyncClient) -> str:
    rows = sorted(client.get_usage(by="agent_version").rows, key=lambda row: row.key)
    return "\n".join(f"{row.key}: {row.mean_score:+.1f}" for row in rows if row.ratings) or "None yet."


ACTIONS = {"sign-up": sign_up, "edit": edit, "roll-back": roll_back, "ratings": ratings}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[2] not in ACTIONS:
        sys.exit(__doc__)
    company, action, *arguments = sys.argv[1:]
    with SyncClient(os.environ.get("TURNWIRE_SERVER", "127.0.0.1:7420"), token=tokens.for_staff(company)) as client:
        try:
            print(ACTIONS[action](client, *arguments))
        except TurnwireError as error:
            sys.exit(error.message)
