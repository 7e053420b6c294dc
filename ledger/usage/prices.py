"""What a request cost: by the user's own prices, or else by those that genai-prices ships. Nothing is downloaded."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache

from blake3 import blake3
from msgspec import json

from ledger.log.notes import PriceSet
from ledger.times import moment
from ledger.usage.reading import Usage

_LOCAL_PROVIDERS = ("ollama", "lmstudio", "llamacpp")


class PriceList:
    """The user's prices, of which the last one set for a model holds, over those of genai-prices."""

    def __init__(self, notes: Iterable[PriceSet]) -> None:
        self.own = {note.model: note for note in notes}
        self.version = blake3(json.encode([_published_version(), self.own])).hexdigest(8)
        """Differs whenever a cost may."""

    def cost(self, model: str, provider: str | None, usage: Usage, time: int) -> float | None:
        """Return dollars, or None if there is no price, or a total alone does not say what to charge."""
        if not usage.input_tokens and not usage.output_tokens:
            return None
        if price := self._own_price(model):
            read, written = usage.cached_tokens, usage.cache_write_tokens
            parts = (
                (usage.input_tokens - read - written, price.input),
                (usage.output_tokens, price.output),
                (read, price.cache_read),
                (written, price.cache_write),
            )
            return sum(count * (price.input if rate is None else rate) for count, rate in parts) / 1e6
        return _published_cost(model, provider, usage, time)

    def _own_price(self, model: str) -> PriceSet | None:
        patterns = (name for name in self.own if name.endswith("*") and model.startswith(name[:-1]))
        return self.own.get(model) or self.own.get(max(patterns, key=len, default=""))


@cache
def _published_version() -> str:
    from importlib.metadata import version

    return version("genai-prices")


@lru_cache(maxsize=1024)
def _published_name(model: str, provider: str | None) -> tuple[str, str | None] | None:
    """Return a model and a provider that genai-prices has a price for. Gateways put the provider before a slash."""
    from genai_prices import Usage, calc_price

    prefix, _, rest = model.partition("/")
    if provider in _LOCAL_PROVIDERS or prefix in _LOCAL_PROVIDERS:
        return None
    names = (model, provider), (rest, prefix), (model, None), (model.rpartition("/")[2], None), (model, "aws")
    for name, seller in names:
        with suppress(LookupError, ValueError):
            if name and calc_price(Usage(input_tokens=1, output_tokens=1), name, provider_id=seller):
                return name, seller
    return None


def _published_cost(model: str, provider: str | None, usage: Usage, time: int) -> float | None:
    if (published := _published_name(model, provider)) is None:
        return None
    import genai_prices

    counts = usage.metrics()
    del counts["total_tokens"]
    counts["cache_read_tokens"] = counts.pop("cached_tokens", 0)
    counts["output_reasoning_tokens"] = counts.pop("reasoning_tokens", 0)
    try:
        price = genai_prices.calc_price(
            genai_prices.Usage(**counts), published[0], provider_id=published[1], genai_request_timestamp=moment(time)
        )
    except ValueError:  # The counts contradict each other.
        return None
    return float(price.total_price)
