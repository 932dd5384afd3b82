"""Hosts a refund tool for each of Python's usual clients: `payer.py SERVER BANK`."""

import asyncio
import sys
import urllib.parse
import urllib.request

import aiohttp
import httpx
import requests
import stripe

from turnwire import Client, ToolContext

SERVER, BANK = sys.argv[1:]
URL = f"{BANK}/v1/refunds"
stripe.enable_telemetry = False
stripe.api_key, stripe.api_base = "sk_test_made_up", BANK


def with_stripe(charge: str, timeout_ms: int) -> str:
    stripe.default_http_client = stripe.new_default_http_client(timeout=timeout_ms / 1000)
    return stripe.Refund.create(charge=charge).id


async def with_httpx(charge: str, timeout_ms: int, context: ToolContext) -> str:
    async with httpx.AsyncClient(timeout=timeout_ms / 1000) as http:
        response = await http.post(URL, data={"charge": charge}, headers={"Idempotency-Key": context.call_id})
    return response.raise_for_status().json()["id"]


def with_requests(charge: str, timeout_ms: int, context: ToolContext) -> str:
    headers = {"Idempotency-Key": context.call_id}
    response = requests.post(URL, data={"charge": charge}, headers=headers, timeout=timeout_ms / 1000)
    response.raise_for_status()
    return response.json()["id"]


async def with_aiohttp(charge: str, timeout_ms: int, context: ToolContext) -> str:
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout_ms / 1000), raise_for_status=True) as http,
        http.post(URL, data={"charge": charge}, headers={"Idempotency-Key": context.call_id}) as response,
    ):
        return (await response.json())["id"]


def with_urllib(charge: str, timeout_ms: int, context: ToolContext) -> str:
    form = urllib.parse.urlencode({"charge": charge}).encode()
    request = urllib.request.Request(URL, form, {"Idempotency-Key": context.call_id})
    with urllib.request.urlopen(request, timeout=timeout_ms / 1000) as response:
        return response.read().decode()


async def main():
    async with Client(SERVER) as client:
        await client.host("shop", [with_stripe, with_httpx, with_requests, with_aiohttp, with_urllib]).start()
        print("hosting", flush=True)
        await asyncio.to_thread(sys.stdin.read)


asyncio.run(main())
