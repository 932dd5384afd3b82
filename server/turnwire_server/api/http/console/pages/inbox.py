"""The inbox: everything that waits for a person."""

from dataclasses import dataclass
from typing import Self

from turnwire import v1 as pb
from turnwire_server.api.http.console.visit import PAGE_SIZE, Page, Visit


@dataclass
class Waiting:
    """A page of each kind of thing that waits. A kind that the visitor may not list is None."""

    approvals: pb.ListApprovalsResponse | None
    unknown: pb.ListCallsResponse | None
    calls: pb.ListCallsResponse | None
    dead_letters: pb.ListRunsResponse | None

    @classmethod
    async def read(cls, visit: Visit, session_id: str = "", *, paged: bool = False) -> Self:
        """With `paged`, each list is at the page that the address names for it."""
        requests: dict[str, pb.ListApprovalsRequest | pb.ListCallsRequest | pb.ListRunsRequest] = {
            "approvals": pb.ListApprovalsRequest(soonest_first=True),
            "unknown": pb.ListCallsRequest(state=pb.CALL_STATE_UNKNOWN, soonest_first=True),
            "calls": pb.ListCallsRequest(state=pb.CALL_STATE_WAITING, soonest_first=True),
            "dead_letters": pb.ListRunsRequest(state=pb.RUN_STATE_DEAD_LETTER),
        }
        for name, request in requests.items():
            request.session_id = session_id
            request.page_size = PAGE_SIZE
            request.page_token = visit.text(name) if paged else ""
        return cls(**{name: await visit.call_if_allowed(request) for name, request in requests.items()})

    @property
    def counts(self) -> dict[str, int]:
        return {
            "approvals": len(self.approvals.approvals) if self.approvals else 0,
            "unknown": len(self.unknown.calls) if self.unknown else 0,
            "calls": len(self.calls.calls) if self.calls else 0,
            "dead_letters": len(self.dead_letters.runs) if self.dead_letters else 0,
        }

    @property
    def count(self) -> int:
        return sum(self.counts.values())

    @property
    def has_more(self) -> bool:
        return any(page and page.next_page_token for page in vars(self).values())


async def inbox(visit: Visit) -> Page:
    shown = await Waiting.read(visit, paged=True)
    return Page("inbox.html", {"shown": shown, "is_later_page": any(map(visit.text, vars(shown)))})
