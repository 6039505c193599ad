"""From a provider's counts of tokens to usage in dollars."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from perdure.settings import Prices
from perdure.types.messages import Usage

_MOST_TOKENS = 10**8
_MOST_DOLLARS = 10**5
# Their models' names mean the same behind any gateway. An open model's price depends on who runs it.
_MAKERS = ("openai", "anthropic", "google", "x-ai")
_LONG_WRITE = 2
"""A write to Anthropic's one-hour cache or OpenAI's twelve-hour one costs this many times plain input."""
_US_ONLY = 1.1
"""What Anthropic's `inference_geo` of `us` multiplies the price of every token by."""


@dataclass(frozen=True)
class Counts:
    """What a provider says of one reply. A figure that is missing or absurd is None."""

    prompt: int | None
    """With the cache's reads and writes."""
    completion: int | None
    cache_read: int = 0
    cache_write: int = 0
    long_cache_write: int = 0
    """The part of `cache_write` that is kept for longer."""
    cost: float | None = None
    units: Mapping[str, int] = field(default_factory=dict)
    """Other things that may have a price of their own, as genai-prices names them."""
    terms: Mapping[str, str] = field(default_factory=dict)
    """The service tier, the speed and the region."""
    model: str | None = None
    """Who did the work, if not the model that was asked."""
    rounds: tuple["Counts", ...] = ()
    """Each time that the provider ran a model for this reply, if it lists them. The totals leave some out."""

    @classmethod
    def from_openai(cls, usage: Any, prompt_field: str, completion_field: str, service_tier: object) -> Self:
        """Read usage in either of OpenAI's shapes, with what other providers add to them."""
        usage = _table(usage)
        given, made = (_table(usage.get(f"{name}_details")) for name in (prompt_field, completion_field))
        prompt, completion = count(usage.get(prompt_field)), count(usage.get(completion_field))
        if prompt and completion is not None:  # Gemini and xAI count reasoning only in the total
            completion = max(completion, (count(usage.get("total_tokens")) or 0) - prompt)
        read = given.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("cached_tokens")
        written = given.get("cache_write_tokens") or usage.get("cache_creation_input_tokens")
        return cls(
            prompt,
            completion,
            cache_read=count(read) or 0,
            cache_write=count(written) or 0,
            long_cache_write=count(_table(given.get("cache_write_tokens_details")).get("ttl_12h_tokens")) or 0,
            cost=_reported_cost(usage),
            units=_counted(
                input_audio_tokens=given.get("audio_tokens"),
                input_image_tokens=given.get("image_tokens"),
                output_audio_tokens=made.get("audio_tokens"),
                output_reasoning_tokens=made.get("reasoning_tokens"),
            ),
            terms={"service_tier": service_tier} if isinstance(service_tier, str) else {},
        )

    @classmethod
    def from_anthropic(cls, usage: dict[str, Any]) -> Self:
        """Read usage in Anthropic's shape, in which the input leaves out the cache's reads and writes."""
        names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        plain, read, written = (count(usage.get(name) or 0) for name in names)
        terms = {name: usage[name] for name in ("speed", "inference_geo") if isinstance(usage.get(name), str)}
        return cls(
            None if plain is None or read is None or written is None else plain + read + written,
            count(usage.get("output_tokens")),
            cache_read=read or 0,
            cache_write=written or 0,
            long_cache_write=count(_table(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")) or 0,
            cost=_reported_cost(usage),
            units=_counted(web_searches=_table(usage.get("server_tool_use")).get("web_search_requests")),
            terms=terms,
            model=usage["model"] if isinstance(usage.get("model"), str) else None,
            rounds=tuple(cls.from_anthropic(terms | _table(each)) for each in usage.get("iterations") or ()),
        )

    def usage(self, tariff: "Tariff | None") -> Usage:
        """Return the tokens with their cost: the provider's own figure, or else the tariff's."""
        prompt, cost = self.prompt or 0, self.cost
        if cost is None and tariff and prompt and self.completion is not None:
            parts = [*self.rounds, Counts(0, 0, units=self.units)] if self.rounds else [self]
            costs = [part._price(tariff) for part in parts]
            cost = None if None in costs else sum(filter(None, costs))
        cached = min(self.cache_read, prompt)
        return Usage(prompt_tokens=prompt, cached_tokens=cached, completion_tokens=self.completion or 0, cost=cost)

    def _price(self, tariff: "Tariff") -> float | None:
        """Price what the tariff knows, and add the two surcharges that no tariff has."""
        prompt = self.prompt or 0
        read = min(self.cache_read, prompt)
        written = min(self.cache_write, prompt - read)
        long = min(self.long_cache_write, written)
        cost = tariff(replace(self, cache_read=read, cache_write=written - long))
        if cost is None:
            return None
        if long:  # they were priced as plain input, whose rate may depend on the length of the prompt
            plain_input = tariff(Counts(prompt, 0, terms=self.terms, model=self.model)) or 0
            cost += (_LONG_WRITE - 1) * plain_input * long / prompt
        if self.terms.get("inference_geo") == "us":
            cost += (_US_ONLY - 1) * (cost - (tariff(Counts(0, 0, units=self.units)) or 0))
        return cost


Tariff = Callable[[Counts], float | None]
"""Gives the dollars for a reply's counts."""


class Listing(NamedTuple):
    window: int | None = None
    tariff: Tariff | None = None


def count(value: object) -> int | None:
    figure = _figure(value, _MOST_TOKENS)
    return None if figure is None else int(figure)


def _reported_cost(usage: dict[str, Any]) -> float | None:
    cost = _figure(usage.get("cost"), _MOST_DOLLARS)
    if cost is None or not usage.get("is_byok"):
        return cost
    # With one's own key, OpenRouter's `cost` is only its fee.
    upstream = _figure(_table(usage.get("cost_details")).get("upstream_inference_cost"), _MOST_DOLLARS)
    return None if upstream is None else cost + upstream


def configured(prices: Prices) -> Tariff:
    """Return the tariff that the setting `prices` gives."""
    read, write = (prices.input if each is None else each for each in (prices.cache_read, prices.cache_write))

    def tariff(counts: Counts) -> float:
        plain = (counts.prompt or 0) - counts.cache_read - counts.cache_write
        cached = counts.cache_read * read + counts.cache_write * write
        return (plain * prices.input + cached + (counts.completion or 0) * prices.output) / 1e6

    return tariff


def look_up(model: str, url: str) -> Listing:
    """Return what genai-prices knows of a model, from the data that it ships with."""
    import genai_prices

    # It knows Bedrock by one of its two hosts, and Google's models without the prefix that Vertex wants.
    host: str | None = re.sub(r"//bedrock-mantle\.([\w-]+)\.api\.aws", r"//bedrock-runtime.\1.amazonaws.com", url)
    if "aiplatform.googleapis.com/" in url:
        model = model.removeprefix("google/")

    def quote(counts: Counts) -> Any:
        with suppress(LookupError, ValueError):
            usage = genai_prices.Usage(
                input_tokens=counts.prompt or 0,
                cache_read_tokens=counts.cache_read,
                cache_write_tokens=counts.cache_write,
                output_tokens=counts.completion or 0,
                **counts.units,
            )
            return genai_prices.calc_price(
                usage, counts.model or model, provider_api_url=host, price_context=dict(counts.terms)
            )
        return None

    def tariff(counts: Counts) -> float | None:
        # It refuses units that may overlap, such as audio and cache reads, where the provider does not say by how much.
        priced = quote(counts) or quote(replace(counts, units={}))
        return float(priced.total_price) if priced else None

    if not (sample := quote(Counts(1, 1))):
        host = None
        sample = quote(Counts(1, 1))
        if not sample or sample.provider.id not in _MAKERS:
            return Listing()
    return Listing(sample.model.context_window, tariff if sample.total_price else None)


def _counted(**units: object) -> dict[str, int]:
    return {name: number for name, value in units.items() if (number := count(value))}


def _figure(value: Any, most: int) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= (figure := float(value)) <= most:
            return figure
    return None


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
