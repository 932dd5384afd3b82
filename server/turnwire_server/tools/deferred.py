"""Tools that have no host, `ask_user` among them. Their calls wait until someone supplies the result."""

from turnwire_server.tools.builtins.definition import define
from turnwire_server.tools.source import Delivery, Later, Source

ASK_USER = define(
    "ask_user",
    "Ask the user a question, and wait for the answer. Use it when you cannot go on without them.",
    {
        "question": {"type": "string", "minLength": 1},
        "choices": {
            "type": "array",
            "items": {"type": "string"},
            "description": "Answers to offer, if there are a few.",
        },
    },
    ["question"],
    intent="Ask the user: {question}",
)


class DeferredSource(Source):
    """The source that defers every call."""

    async def execute(self, delivery: Delivery) -> Later:
        return Later(delivery.tool.definition.timeout_seconds)
