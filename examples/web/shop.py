"""The shop's own server: it serves the page, says who the customer is, and hosts the refund tool.

No chat request passes through it.
"""

import argparse
import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

import jwt
from aiohttp import web

from turnwire import Client, Tier, ToolError, tool

HERE = Path(__file__).parent
refunds: list[tuple[int, int]] = []
"""Stands for the payment provider."""


def preview(order: int) -> str:
    return f"It goes back to the card that paid for order {order}."


@tool(tier=Tier.ALWAYS_CONFIRM, once_per=["order"], label="Refund", preview=preview)
async def refund(order: int, cents: int) -> str:
    """Refund part or all of an order."""
    # A real shop checks here that the order is this customer's.
    left = 4250 - sum(paid for each, paid in refunds if each == order)
    if not 0 < cents <= left:
        raise ToolError(f"order {order} can be refunded by up to {left} cents")
    refunds.append((order, cents))
    return f"${cents / 100:.2f} is on its way back to your card."


def token_for(customer: str) -> str:
    # With `approve`, customers confirm their own refunds, but never a repeat. Without it, all wait for the shop.
    claims = {"sub": customer, "user_key": customer, "scope": "run approve", "exp": int(time.time()) + 600}
    return jwt.encode({"iss": "shop", "aud": "turnwire", **claims}, os.environ["JWT_SECRET"])


async def main(server: str, http: str, port: int) -> None:
    async def page(request: web.Request) -> web.FileResponse:
        return web.FileResponse(HERE / "index.html")

    async def sign_in(request: web.Request) -> web.Response:
        # A real shop takes the customer from its own login.
        return web.json_response({"url": http, "token": token_for("customer-1")})

    app = web.Application()
    app.add_routes([web.get("/", page), web.get("/sign-in", sign_in), web.static("/build", HERE / "build")])
    runner = web.AppRunner(app)
    await runner.setup()
    async with Client(server, token=os.environ["SHOP_TOKEN"]) as client, client.host("shop", [refund]):
        await web.TCPSite(runner, "127.0.0.1", port).start()
        print(f"Open http://localhost:{port}", flush=True)
        try:
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:7420", help="Turnwire's gRPC port")
    parser.add_argument("--http", default="http://127.0.0.1:7421", help="Turnwire's HTTP port, as browsers reach it")
    parser.add_argument("--port", type=int, default=8000)
    with suppress(KeyboardInterrupt):
        asyncio.run(main(**vars(parser.parse_args())))
