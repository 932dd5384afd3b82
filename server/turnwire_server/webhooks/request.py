"""Sends one item, as a POST that is signed by the Standard Webhooks specification."""

import asyncio
import math
import ssl
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

import httpx
import orjson
import standardwebhooks
from google.protobuf.json_format import MessageToDict

from turnwire import v1 as pb
from turnwire_server.util.retry_after import retry_after_in
from turnwire_server.webhooks.settings import WebhookSettings

TIMEOUT_SECONDS = 15

_system_certificates = cache(ssl.create_default_context)


class PostFailure(NamedTuple):
    """Why an item was not accepted."""

    cause: str
    asked_seconds: float = 0
    """How long the receiver wants to be sent nothing."""


def body_of(item: pb.Activity) -> bytes:
    """The item's fields, with its event's time as `timestamp` and its event's own fields as `data`."""
    fields = MessageToDict(item, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
    event = fields.pop("event")
    return orjson.dumps({**fields, "timestamp": event["time"], "data": event[item.type]})


async def post(webhook: WebhookSettings, item: pb.Activity) -> PostFailure | None:
    body = body_of(item)
    now = datetime.now(UTC).replace(microsecond=0)
    signers = [standardwebhooks.Webhook(each.get_secret_value()) for each in (webhook.secret, *webhook.old_secrets)]
    headers = {
        "content-type": "application/json",
        "webhook-id": item.activity_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(signer.sign(item.activity_id, now, body) for signer in signers),
    }
    url = webhook.url.get_secret_value()
    try:
        # Only the config names addresses, so no proxy is used, and a redirect is a failure.
        async with (
            asyncio.timeout(TIMEOUT_SECONDS),
            httpx.AsyncClient(verify=_system_certificates(), trust_env=False, timeout=None) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            return None if response.is_success else _refusal(response)
    except TimeoutError:
        return PostFailure(f"it did not answer within {TIMEOUT_SECONDS} s")
    except httpx.ConnectError as error:
        return PostFailure(f"cannot connect to {webhook.host}: {error}")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        # Their messages may quote the whole URL.
        return PostFailure(f"the request failed ({type(error).__name__})")


def _refusal(response: httpx.Response) -> PostFailure:
    cause = f"it answered with HTTP status {response.status_code}"
    if response.status_code == httpx.codes.GONE:
        return PostFailure(f"{cause}, and is disabled until `turnwire webhooks --resume`", math.inf)
    if seconds := math.ceil(retry_after_in(response.headers, datetime.now(UTC).timestamp()) or 0):
        return PostFailure(f"{cause}, and asked for a wait of {seconds} s", seconds)
    return PostFailure(cause)
