"""From a provider's counts of tokens to usage in dollars."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from perdure.settings import Prices
from perdure.types.messages import Usage

_MOST_TOKENS = 10**8
_MOST_DOLLARS = 10**5
# Their models' names mean the same behind any gateway. An open model's price depends on who runs it.
_MAKERS = ("openai", "anthropic", "google", "x-ai")


@dataclass(frozen=True)
class Counts:
    """What a provider says of one reply. A figure that is missing or absurd is None."""

    prompt: int | None
    """With the cache's reads and writes."""
    completion: int | None
    cache_read: int = 0
    cache_write: int = 0
    cost: float | None = None

    @classmethod
    def read(cls, usage: Any, prompt_field: str, completion_field: str) -> Self:
        """From usage in either of OpenAI's shapes, with what other providers add to them."""
        usage = _table(usage)
        details = _table(usage.get(f"{prompt_field}_details"))
        prompt, completion = count(usage.get(prompt_field)), count(usage.get(completion_field))
        if prompt and completion is not None:  # Gemini and xAI count reasoning only in the total
            completion = max(completion, (count(usage.get("total_tokens")) or 0) - prompt)
        read = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("cached_tokens")
        written = details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens")
        return cls(prompt, completion, count(read) or 0, count(written) or 0, reported_cost(usage))

    def usage(self, tariff: "Tariff | None") -> Usage:
        prompt, cost = self.prompt or 0, self.cost
        read = min(self.cache_read, prompt)
        written = min(self.cache_write, prompt - read)
        if cost is None and tariff and prompt and self.completion is not None:
            cost = tariff(prompt - read - written, read, written, self.completion)
        return Usage(prompt_tokens=prompt, cached_tokens=read, completion_tokens=self.completion or 0, cost=cost)


Tariff = Callable[[int, int, int, int], float | None]
"""The dollars for so many tokens of plain input, cache reads, cache writes and output."""


class Listing(NamedTuple):
    window: int | None = None
    tariff: Tariff | None = None


def count(value: object) -> int | None:
    figure = _figure(value, _MOST_TOKENS)
    return None if figure is None else int(figure)


def reported_cost(usage: dict[str, Any]) -> float | None:
    cost = _figure(usage.get("cost"), _MOST_DOLLARS)
    if cost is None or not usage.get("is_byok"):
        return cost
    # With one's own key, OpenRouter's `cost` is only its fee.
    upstream = _figure(_table(usage.get("cost_details")).get("upstream_inference_cost"), _MOST_DOLLARS)
    return None if upstream is None else cost + upstream


def configured(prices: Prices) -> Tariff:
    read, write = (prices.input if each is None else each for each in (prices.cache_read, prices.cache_write))
    rates = (prices.input, read, write, prices.output)
    return lambda *tokens: sum(n * rate for n, rate in zip(tokens, rates, strict=True)) / 1e6


def look_up(model: str, url: str) -> Listing:
    """What genai-prices knows of a model, from the data that it ships with."""
    import genai_prices

    def quote(host: Any, plain: int, read: int, written: int, output: int) -> Any:
        usage = genai_prices.Usage(
            input_tokens=plain + read + written,
            cache_read_tokens=read,
            cache_write_tokens=written,
            output_tokens=output,
        )
        with suppress(LookupError, ValueError):
            return genai_prices.calc_price(usage, model, provider_api_url=host)
        return None

    host: str | None = url
    if not (sample := quote(host, 1, 0, 0, 1)):
        sample = quote(host := None, 1, 0, 0, 1)
        if not sample or sample.provider.id not in _MAKERS:
            return Listing()

    def tariff(*tokens: int) -> float | None:
        return float(priced.total_price) if (priced := quote(host, *tokens)) else None

    return Listing(sample.model.context_window, tariff if sample.total_price else None)


def _figure(value: Any, most: int) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= (figure := float(value)) <= most:
            return figure
    return None


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
