"""The web pages that a model's reply cites."""

from typing import NamedTuple

from turnwire import v1 as pb


class CitedPage(NamedTuple):
    """One page. Its id is the same in a stream and in the history."""

    id: str
    url: str
    title: str


def sources_in(reply: pb.Message, sequence: int) -> list[CitedPage]:
    """Each page once. A chat makes links of them, so a URL such as `javascript:` is left out."""
    cited = (each for block in reply.content for each in block.citations)
    titles = {each.url: each.title for each in cited if each.url.lower().startswith(("http://", "https://"))}
    return [CitedPage(f"source_{sequence}_{index}", *page) for index, page in enumerate(titles.items())]
