"""One delivery of one item: a POST that is signed by the Standard Webhooks specification."""

from datetime import UTC, datetime

import aiohttp
import orjson
import standardwebhooks
from google.protobuf.json_format import MessageToDict

from turnwire import v1 as pb
from turnwire_server.webhooks.settings import WebhookSettings

TIMEOUT_SECONDS = 15


def body_of(item: pb.Activity) -> bytes:
    """The item's fields, with its event's time as `timestamp` and its event's own fields as `data`."""
    fields = MessageToDict(item, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
    event = fields.pop("event")
    return orjson.dumps({**fields, "timestamp": event["time"], "data": event[item.type]})


async def post(webhook: WebhookSettings, item: pb.Activity) -> str:
    """Returns why the item was not accepted, or nothing if it was."""
    body = body_of(item)
    now = datetime.now(UTC).replace(microsecond=0)
    signer = standardwebhooks.Webhook(webhook.secret.get_secret_value())
    headers = {
        "content-type": "application/json",
        "webhook-id": item.activity_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": signer.sign(item.activity_id, now, body),
    }
    url = webhook.url.get_secret_value()
    timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
    try:
        # Only the config names addresses, so a redirect is a failure.
        async with aiohttp.request(
            "POST", url, data=body, headers=headers, timeout=timeout, allow_redirects=False
        ) as response:
            return "" if 200 <= response.status < 300 else f"it answered with HTTP status {response.status}"
    except TimeoutError:
        return f"it did not answer within {TIMEOUT_SECONDS} s"
    except aiohttp.ClientConnectorError as error:
        return str(error)
    except (aiohttp.ClientError, ValueError) as error:
        # Their messages may quote the whole URL.
        return f"the request failed ({type(error).__name__})"
