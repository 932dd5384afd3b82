"""What a customer's browser does: python customer.py COMPANY NAME say TEXT | reload | rate SCORE."""

import json
import os
import sys
import uuid

import httpx
import tokens

CHAT_ID = "help"


def say(http: httpx.Client, text: str) -> str:
    message = {"id": uuid.uuid4().hex, "role": "user", "parts": [{"type": "text", "text": text}]}
    return _reply(http.post("/chat/triage", json={"id": CHAT_ID, "messages": [message]}))


def reload(http: httpx.Client) -> str:
    """Waits for a reply that is under way, and shows the whole chat."""
    _reply(http.get(f"/chat/triage/{CHAT_ID}/stream"))
    parts = [(message["role"], part) for message in _history(http) for part in message["parts"]]
    return "\n".join(f"{role}: {part['text']}" for role, part in parts if part["type"] == "text")


def rate(http: httpx.Client, score: str) -> str:
    """Rates the newest reply, whose id is that of its run."""
    if not (run_ids := [message["id"] for message in _history(http) if message["role"] == "assistant"]):
        return "There is no reply yet."
    _checked(http.post("/turnwire.v1.AgentService/RateRun", json={"runId": run_ids[-1], "score": float(score)}))
    return "Thank you."


def _history(http: httpx.Client) -> list[dict]:
    return _checked(http.get(f"/chat/triage/{CHAT_ID}/messages")).json()


def _reply(response: httpx.Response) -> str:
    chunks = [json.loads(line[6:]) for line in _checked(response).text.split("\n") if line.startswith("data: {")]
    return "".join(
        chunk.get("errorText") or chunk["delta"] for chunk in chunks if chunk["type"] in ("text-delta", "error")
    )


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_error:
        sys.exit(response.text)
    return response


ACTIONS = {"say": say, "reload": reload, "rate": rate}

if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[3] not in ACTIONS:
        sys.exit(__doc__)
    company, name, action, *arguments = sys.argv[1:]
    headers = {"authorization": f"Bearer {tokens.for_customer(company, name)}"}
    url = f"http://{os.environ.get('TURNWIRE_HTTP', '127.0.0.1:7421')}"
    with httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as http:
        try:
            print(ACTIONS[action](http, *arguments))
        except httpx.TransportError as error:
            sys.exit(f"The server is away ({error}). Reload when it is back.")
