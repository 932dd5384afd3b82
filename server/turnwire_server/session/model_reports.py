"""What a provider reports of a request, from which its end is logged and priced."""

from dataclasses import dataclass, field
from decimal import Decimal

from turnwire import v1 as pb

PRICE_TERMS = ("service_tier", "speed")
"""The fields of a request, and of its response, that choose among a model's prices."""


@dataclass(slots=True)
class ModelReport:
    """What a provider has said of a call, apart from the reply. It counts even if the call then fails."""

    usage: pb.Usage | None = None
    usage_is_summed: bool = False
    """The provider ran tools of its own, and counted the prompt again after each."""
    hour_cache_write_tokens: int = 0
    """The part of the cache's writes that lasts an hour, and costs more."""
    price_terms: dict[str, str] = field(default_factory=dict)
    """Those of `PRICE_TERMS` that it named."""
    charge: Decimal | None = None
    """What it says that the call cost, in its own currency."""
    response_id: str = ""
    response_model: str = ""
