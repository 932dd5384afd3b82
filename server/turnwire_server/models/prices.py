"""List prices and context windows from genai-prices, which takes most of a second to load."""

from __future__ import annotations

from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING

from turnwire_server.models.settings import ModelSettings, ProviderSettings
from turnwire_server.session.model_reports import PRICE_TERMS, ModelReport

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider, TieredPrices


def may_be_listed(provider: ProviderSettings) -> bool:
    return bool(provider.price_list) or (provider.base_url or "").startswith("https:")


def _seller(provider: ProviderSettings) -> Provider | None:
    if not may_be_listed(provider):
        return None
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider(None, provider.price_list, provider.base_url)
    except LookupError:
        return None


def look_up(provider: ProviderSettings, model: str) -> ModelInfo | None:
    if (seller := _seller(provider)) is None:
        return None
    from genai_prices.data_snapshot import get_snapshot

    # Vertex's Chat Completions names a model after its publisher.
    name = model.removeprefix("google/") if provider.cloud == "vertex" else model
    return seller.find_model(name.lower(), all_providers=get_snapshot().providers)


class Prices:
    """One model's prices. It gives the sum that genai-prices would, without the checks that make that take 0.2 ms."""

    def __init__(self, listing: ModelInfo | None, provider: ProviderSettings, settings: ModelSettings) -> None:
        self._listing = listing
        asked = provider.extra_body | settings.extra_body
        self._asked_terms = {name: term for name in PRICE_TERMS if isinstance(term := asked.get(name), str)}
        """They hold unless the response names others, so a call that is cut off is priced by them too."""
        overrides = {
            "input_mtok": settings.input_price,
            "output_mtok": settings.output_price,
            "cache_read_mtok": settings.cache_read_price,
            "cache_write_mtok": settings.cache_write_price,
            "web_searches_kcount": settings.web_search_price,
        }
        self._overrides = {unit: price for unit, price in overrides.items() if price is not None}
        self.known = listing is not None or {"input_mtok", "output_mtok"} <= self._overrides.keys()
        seller = _seller(provider)
        # Its price depends on whom it routes a call to. Other servers' `cost` may be in any currency.
        self.are_reported = seller is not None and seller.id == "openrouter" and not (self._overrides and self.known)

    def cost(self, report: ModelReport, now: float) -> Decimal | None:
        if self.are_reported and report.charge is not None:
            return report.charge
        if not self.known or (usage := report.usage) is None:
            return None
        prices = self._at(now, report.price_terms)

        def rate(unit: str, otherwise: Decimal = Decimal(0)) -> Decimal:
            price: Decimal | TieredPrices | None = prices.get(unit)
            if price is None:
                return otherwise
            if isinstance(price, Decimal):
                return price
            return next((tier.price for tier in reversed(price.tiers) if usage.input_tokens > tier.start), price.base)

        # Some providers report a part that is larger than its whole.
        read = min(usage.cache_read_tokens, usage.input_tokens)
        written = min(usage.cache_write_tokens, usage.input_tokens - read)
        for_an_hour = min(report.hour_cache_write_tokens, written)
        reasoning = min(usage.reasoning_tokens, usage.output_tokens)
        input_rate = rate("input_mtok")
        write_rate = rate("cache_write_mtok", input_rate)
        output_rate = rate("output_mtok")
        millionths = (
            (usage.input_tokens - read - written) * input_rate
            + read * rate("cache_read_mtok", input_rate)
            + (written - for_an_hour) * write_rate
            + for_an_hour * rate("cache_write_1h_mtok", write_rate)
            + (usage.output_tokens - reasoning) * output_rate
            + reasoning * rate("output_reasoning_mtok", output_rate)
            + 1000 * rate("requests_kcount")
            + 1000 * usage.web_searches * rate("web_searches_kcount")
        )
        return millionths / 1_000_000

    def covers_searches(self, now: float) -> bool:
        return self._at(now, {}).get("web_searches_kcount") is not None

    def _at(self, now: float, terms: dict[str, str]) -> dict[str, Decimal | TieredPrices | None]:
        moment = datetime.fromtimestamp(now, UTC)
        listed = vars(self._listing.get_prices(moment, self._asked_terms | terms)) if self._listing else {}
        return listed | self._overrides
