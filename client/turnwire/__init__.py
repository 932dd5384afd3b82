"""The Python SDK for Turnwire. The protocol's messages are in `turnwire.v1`."""

from turnwire._connection import Tls
from turnwire.activity import ActivityStream
from turnwire.approvals import Approval
from turnwire.client import Client
from turnwire.content import Document, Image, ToolOutput, text_of
from turnwire.errors import TurnwireError
from turnwire.events import Watch
from turnwire.hosting import HostedToolset
from turnwire.options import RunOptions
from turnwire.result import Result
from turnwire.run import Run
from turnwire.sync import SyncActivityStream, SyncClient, SyncHostedToolset, SyncRun, SyncWatch
from turnwire.tools import Deferred, Deny, NeedsApproval, OutcomeUnknown, Tier, Tool, ToolContext, ToolError, tool

__all__ = [
    "ActivityStream",
    "Approval",
    "Client",
    "Deferred",
    "Deny",
    "Document",
    "HostedToolset",
    "Image",
    "NeedsApproval",
    "OutcomeUnknown",
    "Result",
    "Run",
    "RunOptions",
    "SyncActivityStream",
    "SyncClient",
    "SyncHostedToolset",
    "SyncRun",
    "SyncWatch",
    "Tier",
    "Tls",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolOutput",
    "TurnwireError",
    "Watch",
    "text_of",
    "tool",
]
