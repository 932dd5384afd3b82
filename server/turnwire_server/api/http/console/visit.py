"""One request for a page: who asks, what the address says, and the way to the API."""

from collections.abc import Collection
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlencode

from google.protobuf.message import Message
from grpc import StatusCode
from starlette.requests import Request

from turnwire_server.api.api import Api
from turnwire_server.policy.caller import Caller, Scope
from turnwire_server.util.errors import Refused, invalid

PAGE_SIZE = 50


class Page(NamedTuple):
    """A template, and the values that it shows."""

    template: str
    values: dict[str, Any]


class Visit:
    """What a page may use. Every RPC is made as the visitor, and is refused as theirs would be."""

    def __init__(self, api: Api, caller: Caller, request: Request) -> None:
        self.caller = caller
        self.path = request.path_params
        self.call = partial(api.call, caller)
        self.pages = partial(api.pages, caller)
        self.stream = partial(api.stream, caller)
        self._query = dict(request.query_params)

    def can(self, scope: Scope) -> bool:
        """Only for leaving out buttons that would be refused."""
        return scope in self.caller.scopes

    def text(self, name: str, default: str = "") -> str:
        """A parameter of the address."""
        return self._query.get(name, "").strip() or default

    def number(self, name: str, default: int) -> int:
        text = self.text(name, str(default))
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise invalid(name, "give a whole number of up to 9 digits")
        return int(text)

    def choice(self, name: str, choices: Collection[str], default: str = "") -> str:
        if (text := self.text(name, default)) not in (default, *choices):
            raise invalid(name, f"choose one of: {', '.join(choices)}")
        return text

    def days(self) -> tuple[datetime | None, datetime | None]:
        """When the day `from` begins and the day `through` ends, in UTC."""
        since, before = self._midnight("from", 0), self._midnight("through", 1)
        if since and before and since >= before:
            raise invalid("through", "it is before the first day")
        return since, before

    def _midnight(self, name: str, days_later: int) -> datetime | None:
        if not (day := self.text(name)):
            return None
        try:
            return datetime.combine(date.fromisoformat(day), time(), UTC) + timedelta(days_later)
        except (ValueError, OverflowError):
            raise invalid(name, "give a day as YYYY-MM-DD") from None

    def link(self, **changes: object) -> str:
        """This page's address with some parameters changed. It goes back to the first page of a list."""
        kept = self._query | {"page": ""} | changes
        return "?" + urlencode({name: value for name, value in kept.items() if value})

    async def call_if_allowed(self, request: Message) -> Any:
        """For a part that the page can do without. None if the visitor lacks its scope."""
        try:
            return await self.call(request)
        except Refused as refusal:
            if refusal.code is not StatusCode.PERMISSION_DENIED:
                raise
            return None
