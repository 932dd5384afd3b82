"""The table of errors: what each code means, and that no quote of a request counts."""

import json
import random
import re
import tomllib
from importlib.resources import files
from typing import get_args

import botocore.session
import pytest
from anthropic.types.shared import ErrorType
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseError

from tests.models.harness import Heard, SetClock, catalog, question, read, sse
from tests.models.test_clouds import aws_frame
from turnwire import v1 as pb
from turnwire.testing import Failure, ScriptedModel
from turnwire_server.models.adapters.clouds import BedrockParser
from turnwire_server.models.errors import MEANINGS, SafetyStop, UnprovenKeyFault, classify, classify_response
from turnwire_server.models.interface import ModelError

ROWS = tomllib.loads(files("turnwire_server.models").joinpath("errors.toml").read_text("utf-8"))["error"]
CODES = [code for row in ROWS for code in row.get("codes", ())]
NO_CREDIT = (
    "Your credit balance is too low to access the Anthropic API. "
    "Please go to Plans & Billing to upgrade or purchase credits."
)
TOO_LARGE = "Request too large for gpt-5 in organization org-a on tokens per min (TPM): Limit 30000, Requested 45000."


def meaning(error):
    return type(error), error.cause


def openai(message, code=None):
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def anthropic(message, kind="invalid_request_error"):
    return {"type": "error", "error": {"type": kind, "message": message}}


def gemini(message, code=400, status="INVALID_ARGUMENT", details=()):
    return [{"error": {"code": code, "message": message, "status": status, "details": details}}]


def openrouter(upstream, code=400):
    raw = upstream if isinstance(upstream, str) else json.dumps(upstream)
    return {"error": {"code": code, "message": "Provider returned error", "metadata": {"raw": raw}}}


def litellm(upstream, code=400):
    message = f"litellm.BadRequestError: AnthropicException - {json.dumps(upstream)}. Received Model Group=claude"
    return {"error": {"message": message, "type": None, "code": str(code)}}


def gemini_quota(*quota_ids):
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": id_} for id_ in quota_ids]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "47.5s"},
    ]
    return gemini("You exceeded your current quota.", 429, "RESOURCE_EXHAUSTED", details)


def expected(code, meanings):
    """What a code must mean. It fails if the test or the table has no word on it."""
    assert any(re.fullmatch(pattern, code, re.IGNORECASE) for pattern in CODES)
    [means] = [means for means, pattern in meanings.items() if re.fullmatch(pattern, code)]
    return MEANINGS[means]


@pytest.mark.parametrize("code", get_args(ResponseError.model_fields["code"].annotation))
def test_each_of_openais_codes_has_its_class_in_a_stream(code):
    meanings = {
        "outage": "server_error",
        "rate_limit": "rate_limit_exceeded",
        "invalid": "invalid_prompt|bio_policy|.*image.*",
        "no_model": "data_residency_mismatch",
        "safety_stop": "misalignment_policy_violation",
        "timeout": "vector_store_timeout",
    }
    call = {"type": "function_call", "call_id": "c", "name": "pay", "arguments": "{}"}
    done = {"type": "response.output_item.done", "output_index": 0, "item": call}
    failed = {"type": "response.failed", "response": {"error": {"code": code, "message": "No."}}}
    with pytest.raises(ModelError) as raised:
        read("openai-responses", sse(done, failed))
    assert meaning(raised.value) == expected(code, meanings)


@pytest.mark.parametrize("kind", get_args(ErrorType))
def test_each_of_anthropics_types_has_its_class_in_a_stream(kind):
    meanings = {
        "invalid": "invalid_request_error|memory_.*",
        "bad_key": "authentication_error",
        "no_credit": "billing_error",
        "forbidden": "permission_error",
        "no_model": "not_found_error",
        "rate_limit": "rate_limit_error",
        "timeout": "timeout_error",
        "outage": "(api|overloaded|conflict)_error",
    }
    with pytest.raises(ModelError) as raised:
        read("anthropic", sse(anthropic("No.", kind)))
    assert meaning(raised.value) == expected(kind, meanings)


def test_each_of_bedrocks_exceptions_has_its_class_before_and_in_a_stream():
    meanings = {
        "invalid": "Validation.*",
        "forbidden": "AccessDenied.*",
        "no_model": "ResourceNotFound.*",
        "rate_limit": "(Throttling|ServiceQuotaExceeded).*",
        "timeout": "ModelTimeout.*",
        "outage": "(InternalServer|ServiceUnavailable|ModelStreamError|ModelError|ModelNotReady).*",
    }
    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    shapes = service.operation_model("InvokeModelWithResponseStream").error_shapes
    assert len(shapes) > 10
    for shape in shapes:
        headers = {"x-amzn-errortype": f"{shape.name}:http://internal.amazon.com/coral/com.amazon.bedrock/"}
        error = classify_response(shape.metadata["error"]["httpStatusCode"], headers, b'{"message": "No."}', 0)
        name = shape.name[0].lower() + shape.name[1:]
        with pytest.raises(ModelError) as raised:
            BedrockParser(Heard()).feed(aws_frame({"message": "No."}, message_type="exception", exception_type=name))
        assert meaning(error) == meaning(raised.value) == expected(shape.name, meanings), shape.name


@pytest.mark.parametrize(
    ("status", "body", "means"),
    [
        (400, anthropic(NO_CREDIT), "no_credit"),
        (
            400,
            anthropic(
                "You have reached your specified API usage limits. You will regain access on 2027-02-01 at 00:00 UTC."
            ),
            "no_credit",
        ),
        (400, gemini("API key expired.", details=[{"reason": "API_KEY_INVALID"}]), "bad_key"),
        (
            400,
            {"error": "Incorrect API key provided: xa***9z. You can obtain an API key from https://console.x.ai."},
            "bad_key",
        ),
        (
            403,
            {"code": "permission-denied", "error": "Content violates usage guidelines. Failed check: BIO"},
            "invalid",
        ),
        (
            403,
            {"error": {"message": 'a/b requires moderation on OpenAI. Your input was flagged for "hate".'}},
            "invalid",
        ),
        (403, {"error": {"code": 403, "message": "Request blocked: prompt injection patterns detected"}}, "invalid"),
        (403, openrouter(openai("Blocked.", "misalignment_policy_violation"), 403), "safety_stop"),
        (403, litellm(openai("Blocked.", "misalignment_policy_violation"), 403), "safety_stop"),
        (429, openai(TOO_LARGE, "rate_limit_exceeded"), "over_allowance"),
        (0, openai(TOO_LARGE, "rate_limit_exceeded"), "over_allowance"),
        (
            413,
            openai("Request too large for model `a/b` in organization `org_a` on tokens per minute"),
            "over_allowance",
        ),
        (429, openai("Rate limit reached for gpt-5 on tokens per min (TPM): Limit 30000, Used 29000"), "rate_limit"),
        (429, openrouter(openai("Slow down.", "rate_limit_exceeded"), 429), "rate_limit"),
        (400, {"message": "The model returned the following errors: prompt is too long: 9 tokens > 8"}, "overflow"),
        (400, openrouter(anthropic("prompt is too long: 9 tokens > 8 maximum")), "overflow"),
        (400, litellm(anthropic("prompt is too long: 9 tokens > 8 maximum")), "overflow"),
        (400, openrouter("[" * 60_000), "invalid"),
        (403, {"error": {"message": "Your chosen model requires moderation and your input was flagged"}}, "invalid"),
        (403, {"error": {"message": "No.", "metadata": {"flagged_input": "hi"}}}, "invalid"),
        (403, {"error": {"message": "No.", "metadata": {"error_type": "content_policy_violation"}}}, "invalid"),
        (
            403,
            {"error": {"message": "No.", "metadata": {"provider_code": "misalignment_policy_violation"}}},
            "safety_stop",
        ),
        (
            400,
            openai("'max_tokens' or 'max_completion_tokens' is too large: 9. This model's maximum context length is"),
            "overflow",
        ),
        (400, {"error": "the input length exceeds the context length"}, "overflow"),
    ],
    ids=range(24),
)
def test_a_providers_own_words_count(status, body, means):
    assert meaning(classify(body, status)) == MEANINGS[means]


def test_a_stop_is_not_retried_even_if_a_header_asks_for_it():
    body = json.dumps(openai("Blocked.", "misalignment_policy_violation")).encode()
    assert meaning(classify_response(403, {"x-should-retry": "true"}, body, 0)) == (
        SafetyStop,
        pb.FAILURE_CAUSE_INVALID_REQUEST,
    )


ECHOES = [
    lambda text: openai(f"Invalid schema for function '{text}': 'x' is not valid.", "invalid_function_parameters"),
    lambda text: openai(f"'{text}' is not one of ['system', 'user'] - 'messages.0.role'"),
    lambda text: anthropic(f"tools.0.custom.input_schema.properties.{text}: Extra inputs are not permitted"),
    lambda text: anthropic(f"messages.2: `tool_use` ids were found without `tool_result` blocks: {text}"),
    lambda text: gemini(f"Invalid JSON payload received. Unknown name \"{text}\" at 'tools[0]': Cannot find field."),
    lambda text: {"message": f"The model returned the following errors: tools.0.custom.name: {text}"},
    lambda text: {"code": "invalid-argument", "error": f"Invalid request content: {text}"},
    lambda text: {"object": "error", "type": "BadRequestError", "code": 400, "message": f"1 validation error:\n{text}"},
    lambda text: {"error": {"code": 400, "type": "invalid_request_error", "message": f"Unrecognized schema: {text}"}},
    lambda text: {"detail": [{"type": "extra_forbidden", "loc": ["body", text], "input": {"code": text}}]},
]
"""By OpenAI (2), Anthropic (2), Gemini, Bedrock, xAI, vLLM, llama.cpp and Mistral."""
RESTING = (pb.FAILURE_CAUSE_AUTH, pb.FAILURE_CAUSE_QUOTA, pb.FAILURE_CAUSE_CAPACITY)
GATEWAYS = [lambda body: body, openrouter, litellm, lambda body: openrouter(litellm(body))]
FRAMES = [
    str,
    "flag_{}".format,
    "\n{}".format,
    '"}}}} {}'.format,
    lambda phrase: json.dumps(openai(phrase, phrase)),
    lambda phrase: litellm(anthropic(phrase, phrase))["error"]["message"],
]


@pytest.mark.parametrize("row", [row for row in ROWS if row.keys() & {"codes", "says"}], ids=lambda row: row["means"])
@settings(max_examples=3, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_no_phrase_of_the_table_counts_when_it_is_quoted(row, data):
    rng = random.Random(data.draw(st.integers()))
    ascii_ = st.characters(codec="ascii")
    for pattern in row.get("codes") or row["says"]:
        phrase = data.draw(st.from_regex(pattern, fullmatch=True, alphabet=ascii_))
        status = rng.choice(row.get("status", [400]))
        # The phrase is a real trigger, where the provider itself says it.
        own = {"code": phrase, "message": "No."} if "codes" in row else {"message": phrase}
        assert classify({"error": own}, status).cause == MEANINGS[row["means"]][1], phrase
        for echo in ECHOES:
            for gateway in GATEWAYS:
                quoted = gateway(echo(rng.choice(FRAMES)(phrase)))
                for each in {400, status}:
                    assert meaning(classify(quoted, each)) == meaning(classify(gateway(echo("pay")), each)), quoted
                assert meaning(classify(quoted, 400)) == MEANINGS["invalid"], quoted
        # This one begins with the caller's own words.
        as_model = classify({"error": {"code": 400, "message": f"{phrase} is not a valid model ID"}}, 400)
        assert isinstance(as_model, UnprovenKeyFault) or as_model.cause not in RESTING, phrase


async def rests_after(failure):
    """The error, and the model and the seconds of each cooldown that it begins."""
    with ScriptedModel([failure]) as fake:
        models = catalog({"p": {"base_url": fake.base_url}})
        chain = models.chain(["p:m", "p:other"])
        route = chain.pick()
        with pytest.raises(ModelError) as raised:
            await route.complete(question(), Heard())
        await models.close()
    chain.failed(route, raised.value)
    rests = [(key.model, key.end_time.ToMilliseconds() / 1000 - SetClock.time) for key in models.resting_keys()]
    return raised.value, rests


MINUTE = "GenerateRequestsPerMinutePerProjectPerModel-FreeTier"
DAY = "GenerateRequestsPerDayPerProjectPerModel-FreeTier"


@pytest.mark.parametrize(
    ("failure", "cause", "rests"),
    [
        (Failure(400, "Invalid schema for function 'flag_insufficient_funds'"), "INVALID_REQUEST", []),
        (Failure(400, body=anthropic(NO_CREDIT)), "QUOTA", [("", 3600)]),
        (Failure(429, TOO_LARGE), "CONTEXT_OVERFLOW", []),
        (Failure(429, body=gemini_quota(MINUTE)), "CAPACITY", [("p:m", 47.5)]),
        (Failure(429, body=gemini_quota(MINUTE), retry_after=5), "CAPACITY", [("p:m", 5)]),
        (Failure(429, body=gemini_quota(MINUTE, DAY)), "QUOTA", [("p:m", 3600)]),
        (Failure(400, headers={"x-amzn-ErrorType": "ServiceQuotaExceededException"}), "CAPACITY", [("p:m", 1)]),
        (Failure(424, headers={"x-amzn-ErrorType": "ModelErrorException"}), "CAPACITY", []),
    ],
    ids=range(8),
)
async def test_a_key_rests_only_for_its_own_fault_and_as_long_as_it_is_told(failure, cause, rests):
    error, seen = await rests_after(failure)
    assert (pb.FailureCause.Name(error.cause), seen) == (f"FAILURE_CAUSE_{cause}", rests)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (Failure(400, f"{NO_CREDIT} is no name for a tool"), "QUOTA"),
        (Failure(400, body=openrouter(anthropic(NO_CREDIT))), "QUOTA"),
        (Failure(400, body=litellm(openai("No.", "insufficient_quota"))), "QUOTA"),
        (Failure(403, body="<!DOCTYPE html><title>Blocked by the firewall</title>"), "AUTH"),
        (Failure(402, "This request requires more credits, or fewer max_tokens."), "QUOTA"),
        (
            Failure(400, body={"error": {"message": "No.", "metadata": {"provider_code": "insufficient_quota"}}}),
            "QUOTA",
        ),
    ],
    ids=range(6),
)
async def test_what_may_not_be_about_this_key_falls_back_and_rests_none(failure, cause):
    error, rests = await rests_after(failure)
    assert (meaning(error), rests) == ((UnprovenKeyFault, pb.FailureCause.Value(f"FAILURE_CAUSE_{cause}")), [])
