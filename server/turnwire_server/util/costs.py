"""How far a cost is known, so that the command line and the console never pass an unknown one off as nothing."""

from typing import Literal

from turnwire import v1 as pb


def qualifier(spent: pb.UsageRow | pb.Receipt) -> Literal["", "at least", "unknown"]:
    """The first two go before the figure, and the last takes its place."""
    if isinstance(spent, pb.Receipt):
        is_known = spent.cost.HasField("usd")
        is_partial = bool(spent.cost.unpriced_models or spent.unreported.tokens)
    else:
        is_known = spent.model_calls > spent.unpriced_calls + spent.usage.unreported_calls
        is_partial = bool(spent.unpriced_calls or spent.unreported_cost_usd)
    if spent.model_calls and not is_known:
        return "unknown"
    return "at least" if is_partial else ""
