"""Web searches that the provider runs, as the Messages and Responses APIs show them and take them back."""

from turnwire.testing.conversation import Conversation, Json
from turnwire.testing.script import Search
from turnwire.testing.streaming import sign

MESSAGES_BLOCKS = ("server_tool_use", "web_search_tool_result")


def messages_result(search: Search, search_id: str, model: str) -> Json:
    page = {"type": "web_search_result", "url": search.url, "title": search.title}
    content = [page | {"encrypted_content": sign(model, search.url)}]
    return {"type": "web_search_tool_result", "tool_use_id": search_id, "content": content}


def messages_citation(search: Search, model: str) -> Json:
    source = {"url": search.url, "title": search.title, "cited_text": search.title}
    return {"type": "web_search_result_location", **source, "encrypted_index": sign(model, search.url)}


def responses_annotation(search: Search, text: str) -> Json:
    return {"type": "url_citation", "url": search.url, "title": search.title, "start_index": 0, "end_index": len(text)}


def unanswered(messages: list[Json]) -> list[Json]:
    """The `server_tool_use` blocks that have no result yet."""
    blocks = [block for message in messages if isinstance(message["content"], list) for block in message["content"]]
    answered = {block["tool_use_id"] for block in blocks if block["type"] == "web_search_tool_result"}
    return [block for block in blocks if block["type"] == "server_tool_use" and block["id"] not in answered]


def check_messages(body: Json, into: Conversation) -> None:
    """A search may lack its result only until the user says something new."""
    waiting: set[str] = set()
    found: set[str] = set()
    for message in body["messages"]:
        blocks: list[Json] = message["content"] if isinstance(message["content"], list) else [{"type": "text"}]
        for block in blocks:
            if block["type"] in MESSAGES_BLOCKS:
                into.require(into.provider_tools, "Tool 'web_search' not found in provided tools")
            if block["type"] == "server_tool_use":
                waiting.add(block["id"])
                into.searches.append(block["input"]["query"])
            elif block["type"] == "web_search_tool_result":
                into.require(block["tool_use_id"] in waiting, "unexpected `tool_use_id` in `web_search_tool_result`")
                waiting.discard(block["tool_use_id"])
                found |= {page["encrypted_content"] for page in block["content"]}
                is_whole = all(
                    page["encrypted_content"] == sign(body["model"], page["url"]) for page in block["content"]
                )
                into.require(is_whole, "Invalid `encrypted_content` in `search_result` block")
            elif message["role"] == "user" and block["type"] != "tool_result":
                into.require(not waiting, "`web_search` tool use was found without a `web_search_tool_result` block")
            for citation in block.get("citations") or ():
                into.require(citation["encrypted_index"] in found, "Could not find search result for citation index.")
