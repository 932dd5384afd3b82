"""One model of one provider: what is known about it, and how to call it."""

import asyncio
import logging
import traceback
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

from turnwire import v1 as pb
from turnwire_server.models import provider_tools
from turnwire_server.models.adapters.claude_cli import ClaudeCli
from turnwire_server.models.adapters.text_protocol import complete_with_text_tools
from turnwire_server.models.interface import Listener, ModelError, ModelRequest, Reply
from turnwire_server.models.keys.pool import Key
from turnwire_server.models.prices import Prices, look_up, may_be_listed
from turnwire_server.models.profiles import profile_for
from turnwire_server.models.replies import markup
from turnwire_server.models.routing.api_client import ApiClient, Provider
from turnwire_server.models.settings import ModelSettings
from turnwire_server.session.model_reports import ModelReport
from turnwire_server.util.clock import Clock

DEFAULT_CONTEXT_WINDOW = 128_000

log = logging.getLogger(__name__)


class Model:
    """A model's profile, prices and keys, and the means to send it a request."""

    def __init__(self, name: str, provider: Provider, settings: ModelSettings, clock: Clock) -> None:
        shared = provider.settings
        self.name = name
        self.pool = provider.pool
        self.provider_settings = shared
        self.profile = profile_for(name.partition(":")[2], shared.api, settings, shared.cloud)
        if settings.max_output_tokens and (limit := self.profile.output_limit):
            settings = settings.model_copy(update={"max_output_tokens": min(settings.max_output_tokens, limit)})
        self._provider = provider
        self._clock = clock
        is_cli = shared.api == "claude-cli"
        self._client = ClaudeCli(name, shared) if is_cli else ApiClient(name, settings, provider)
        self._text_tools = is_cli or (settings.tool_protocol or shared.tool_protocol) == "text"
        if self._text_tools:  # The provider then sees no tools.
            self.profile = self.profile.model_copy(update={"effort_with_tools": "any"})
        self.has_provider_tools = provider_tools.has_provider_tools(shared, self.profile) and not self._text_tools
        self._has_extra_tools = "tools" in shared.extra_body | settings.extra_body
        listing = look_up(shared, self.profile.base_model)
        self._prices = Prices(listing, shared, settings)
        self.priced = self._prices.known
        listed_window = listing.context_window if listing else None
        known_window = settings.context_window or shared.context_window or self.profile.context_window or listed_window
        self.context_window = known_window or DEFAULT_CONTEXT_WINDOW
        self.window_is_guessed = not known_window
        self.is_hosted = may_be_listed(shared)
        self._has_logged_warnings = False
        choices = (settings.leak_check, shared.leak_check, bool(self.profile.leak_check))
        self.checks_leaks = next(choice for choice in choices if choice is not None)

    @property
    def warnings(self) -> list[str]:
        """What an operator should know before relying on this model."""
        section = f'[models."{self.name}"]'
        warnings = []
        if self.profile.base_model.startswith("arn:"):
            problem = f"{self.name} does not say which model it is, so requests may not suit it"
            warnings.append(f"{problem}; set base_model to that model's id in {section}")
        if self.window_is_guessed:
            guess = f"the context window of {self.name} is guessed to be {self.context_window:,} tokens"
            warnings.append(f"{guess}; set context_window in {section}")
        if not (self.priced or self._prices.are_reported):
            problem = f"{self.name} has no price, so its cost is not counted"
            warnings.append(f"{problem}; set input_price and output_price in {section}")
        if retires := self.profile.retires:
            tense = "is" if retires > datetime.fromtimestamp(self._clock.now(), UTC).date() else "was"
            warnings.append(f"the announced shutdown of {self.name} {tense} on {retires}; choose a current model")
        return warnings

    def log_warnings(self) -> None:
        """Only the first call logs anything. Callers hear of a hosted model's warnings in events too."""
        if not self._has_logged_warnings:
            self._has_logged_warnings = True
            for warning in self.warnings:
                log.log(logging.INFO if self.is_hosted else logging.WARNING, "%s", warning)

    def digest(self, request: ModelRequest) -> bytes:
        """Equal for two requests that would reach the provider as the same."""
        return self._client.digest(self._with_provider_tools(request))

    @property
    def searches_are_priced(self) -> bool:
        return self._prices.covers_searches(self._clock.now())

    def cost(self, report: ModelReport) -> Decimal | None:
        """US dollars for one call."""
        return self._prices.cost(report, self._clock.now())

    async def complete(self, key: Key, request: ModelRequest, listener: Listener) -> Reply:
        seconds = self._provider.settings.reply_seconds
        call = partial(self._call_and_read_think_tags, key)
        try:
            request = self._with_provider_tools(request)
            async with asyncio.timeout(seconds):
                if self._text_tools:
                    reply = await complete_with_text_tools(call, request, listener)
                else:
                    reply = await call(request, listener)
            return markup.with_call_reminder(reply, request)
        except ModelError as error:
            error.args = (f"{self.name}: {self._provider.printable(str(error))}",)
            raise error from None
        except TimeoutError:
            problem = f"{self.name}: the reply did not end within {seconds:g} s"
            raise ModelError(pb.FAILURE_CAUSE_TIMEOUT, problem) from None
        except Exception as error:
            # An exception's own text may hold a header, so the log gets it only cleaned.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("calling %s failed: %s\n%s", self.name, self._provider.printable(repr(error)), frames)
            raise ModelError(pb.FAILURE_CAUSE_INTERNAL, f"{self.name}: the call failed inside Turnwire") from None

    def _with_provider_tools(self, request: ModelRequest) -> ModelRequest:
        if request.provider_tools and not self.has_provider_tools:
            request = replace(request, provider_tools=())
        offered = self.has_provider_tools and (bool(request.provider_tools) or self._has_extra_tools)
        return provider_tools.fit(request, self.name, offered=offered)

    async def _call_and_read_think_tags(self, key: Key, request: ModelRequest, listener: Listener) -> Reply:
        is_opened = self.profile.template_opens_thinking
        tags = markup.ThinkTagListener(listener, is_opened=is_opened)
        reply = await self._client.send(key, request, tags)
        tags.flush()
        # A server of one's own may run any model under any name, with nothing to take its reasoning out.
        may_be_opened = is_opened or (
            self.provider_settings.api == "openai-chat" and not self.provider_settings.price_list
        )
        if may_be_opened:
            reply = markup.with_opening_tag(reply, is_certain=is_opened)
        return markup.with_think_tags_read(reply)
