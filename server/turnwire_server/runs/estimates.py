"""What a model call spent and did not report. Without it, stopping each reply would get round every budget."""

from collections.abc import Iterable

from turnwire import v1 as pb
from turnwire_server.context.tokens import estimate, estimate_blocks, estimate_text
from turnwire_server.models.interface import ModelRequest
from turnwire_server.models.routing.model import Model
from turnwire_server.session.bound_tools import callable_tools, listed
from turnwire_server.session.model_reports import ModelReport
from turnwire_server.session.record_pb2 import Plan


def of_call(model: Model, request: ModelRequest, output_tokens: int, report: ModelReport) -> pb.Estimate:
    """Anthropic reports the input as its reply begins, and the output only at the end."""
    reported = report.usage or pb.Usage()
    missing = pb.Usage(output_tokens=max(0, output_tokens - reported.output_tokens))
    if not reported.input_tokens:
        texts = [*request.system, *(tool.name + tool.description + tool.schema_json for tool in request.tools)]
        turns = sum(estimate_blocks(turn.blocks) for turn in request.turns)
        missing.input_tokens = sum(map(estimate_text, texts)) + turns
    return _priced(model, missing, report.price_terms)


def of_lost_call(model: Model, plan: Plan, history: Iterable[pb.Message]) -> pb.Estimate:
    """Its worker is gone, so all that is known is about what it was sent."""
    texts = [
        *(block.text for block in plan.prompt),
        *(tool.input_schema_json for tool in listed(plan, callable_tools(plan))),
    ]
    return _priced(model, pb.Usage(input_tokens=sum(map(estimate_text, texts)) + estimate(history)), {})


def _priced(model: Model, usage: pb.Usage, terms: dict[str, str]) -> pb.Estimate:
    cost = model.cost(ModelReport(usage, price_terms=terms))
    return pb.Estimate(tokens=usage.input_tokens + usage.output_tokens, cost_usd="" if cost is None else f"{cost:f}")
