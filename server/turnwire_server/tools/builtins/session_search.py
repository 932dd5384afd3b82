"""Search of the same user's other sessions."""

from collections.abc import Awaitable, Callable

from turnwire import v1 as pb
from turnwire_server.tools.builtins.definition import define
from turnwire_server.tools.source import Answered, text_answer

MAX_HITS = 10

Search = Callable[[str, pb.SearchSessionsRequest, str], Awaitable[pb.SearchSessionsResponse]]
"""Takes a tenant, the request, and a session to leave out."""

DEFINITION = define(
    "session_search",
    "Search earlier conversations with this user. It finds the messages that contain every word of the query.",
    {"query": {"type": "string", "description": "One or two distinctive words"}},
    ["query"],
    intent="Search earlier sessions for {query}",
)


async def find(search: Search, tenant: str, user_key: str, session_id: str, query: str) -> Answered:
    found = await search(
        tenant, pb.SearchSessionsRequest(query=query, user_key=user_key, page_size=MAX_HITS), session_id
    )
    lines = [" ".join(f'- In "{hit.title}": {hit.snippet}'.split()) for hit in found.hits]
    if found.next_page_token:
        lines.append("There are older matches too. Add a word to narrow the search.")
    return text_answer("\n".join(lines) or "Nothing was found. Try fewer or other words.")
