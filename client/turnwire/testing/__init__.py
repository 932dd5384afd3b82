"""A scripted model on loopback, for testing agents with no key, no cost and no chance."""

from turnwire.testing.conversation import Message
from turnwire.testing.model import Script, ScriptedModel
from turnwire.testing.replay import RecordedCall, Replay, call_statuses
from turnwire.testing.request import Api, Request
from turnwire.testing.script import Answer, Call, Failure, Gate, Reply, Search, Usage

__all__ = [
    "Answer",
    "Api",
    "Call",
    "Failure",
    "Gate",
    "Message",
    "RecordedCall",
    "Replay",
    "Reply",
    "Request",
    "Script",
    "ScriptedModel",
    "Search",
    "Usage",
    "call_statuses",
]
