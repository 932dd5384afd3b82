"""A shop's end of a webhook."""

import asyncio
import base64
import json

from aiohttp import web
from aiohttp.test_utils import TestServer
from standardwebhooks import Webhook

SECRET = "whsec_" + base64.b64encode(b"a key of twenty-four bytes").decode()


class Receiver:
    """Verifies each request with the `standardwebhooks` library, and answers with `status`, or hangs if it is None."""

    def __init__(self, status=204, headers=None):
        self.status, self.headers, self.secret = status, headers or {}, SECRET
        self._received = asyncio.Queue()
        app = web.Application()
        app.router.add_post("/hook", self._handle)
        self._server = TestServer(app, host="127.0.0.1")

    def config(self, **keys):
        keys = {"url": f"{self._server.make_url('/hook')}?token=private", "secret": SECRET, **keys}
        return "[[webhooks]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())

    async def next(self):
        """The body of the next request."""
        return await self._received.get()

    def has_unread(self):
        return not self._received.empty()

    def forget_unread(self):
        self._received = asyncio.Queue()

    async def _handle(self, request):
        body = Webhook(self.secret).verify(await request.read(), dict(request.headers))
        assert request.headers["webhook-id"] == body["activity_id"]
        status = self.status
        self._received.put_nowait(body)
        if status is None:
            await asyncio.Future()
        return web.Response(status=status, headers={"location": "/hook", **self.headers})

    async def __aenter__(self):
        await self._server.start_server(shutdown_timeout=0.01)
        return self

    async def __aexit__(self, *_):
        await self._server.close()
