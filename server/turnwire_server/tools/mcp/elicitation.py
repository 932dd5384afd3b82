"""Converts a server's request for the user's input into a question, and the answer back."""

import json

from mcp import types

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.session.content import clip
from turnwire_server.session.questions import Answer

MAX_MESSAGE_BYTES = 4 << 10
MAX_SCHEMA_BYTES = 32 << 10
MAX_URL_LENGTH = 4096
MAX_STATE_LENGTH = 256 << 10


def capabilities(knows_user: bool) -> types.ElicitationCapability:
    """Whoever opens a page for a server that cannot tell users apart acts for them all."""
    visits = types.UrlElicitationCapability() if knows_user else None
    return types.ElicitationCapability(form=types.FormElicitationCapability(), url=visits)


def question(server: str, asked: types.ElicitRequestParams, knows_user: bool) -> pb.Question:
    """Raises ValueError with why it cannot be put to the user."""
    made = pb.Question(mcp_server=server, message=clip(asked.message, MAX_MESSAGE_BYTES))
    if isinstance(asked, types.ElicitRequestURLParams):
        is_address = asked.url.lower().startswith(("https://", "http://")) and asked.url.isprintable()
        if not (knows_user and is_address and len(asked.url) <= MAX_URL_LENGTH):
            raise ValueError("it asks for a visit to an address that this user cannot be sent to")
        made.MergeFrom(pb.Question(kind=pb.QUESTION_KIND_VISIT, url=asked.url))
        return made
    made.kind = pb.QUESTION_KIND_FORM
    made.schema_json = json.dumps(asked.requested_schema, ensure_ascii=False, separators=(",", ":"))
    if len(made.schema_json.encode()) > MAX_SCHEMA_BYTES:
        raise ValueError(f"its form is over the limit of {MAX_SCHEMA_BYTES >> 10} KiB")
    schemas.compiled(made.schema_json)
    if not all(isinstance(field, dict) for field in schemas.plain_object(made.schema_json)["properties"].values()):
        raise ValueError("a field of its form is not an object")
    return made


def asks_for_values(asked: pb.Question) -> bool:
    """Whether its answer can say more than yes or no."""
    fields = schemas.plain_object(asked.schema_json)["properties"].values()
    return [field.get("type") for field in fields] not in ([], ["boolean"])


def response(answer: Answer) -> types.ElicitResult:
    if answer.status == pb.TOOL_STATUS_OK:
        return types.ElicitResult(action="accept", content=json.loads(answer.values_json or "null"))
    return types.ElicitResult(action="decline" if answer.status == pb.TOOL_STATUS_ERROR else "cancel")
