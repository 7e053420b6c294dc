"""What a request cost: by the user's own prices, or else by those that genai-prices ships. Nothing is downloaded."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blake3 import blake3
from msgspec import json

from ledger.log.notes import PriceSet
from ledger.times import moment
from ledger.usage.reading import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_OTHER_CHARGES = frozenset({"requests_kcount", "output_reasoning_mtok"})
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
            return _at_rates(usage, price.input, price.output, price.cache_read, price.cache_write)
        return _published_cost(model, provider, usage, time)

    def _own_price(self, model: str) -> PriceSet | None:
        patterns = (name for name in self.own if name.endswith("*") and model.startswith(name[:-1]))
        return self.own.get(model) or self.own.get(max(patterns, key=len, default=""))


@cache
def _published_version() -> str:
    """Hash the file of prices. Importing it, or `importlib.metadata`, would slow every listing."""
    package = find_spec("genai_prices")
    assert package and package.origin, "genai-prices is not installed"
    return blake3(Path(package.origin).with_name("data.py").read_bytes()).hexdigest()


def _at_rates(usage: Usage, input: float, output: float, cache_read: float | None, cache_write: float | None) -> float:
    read, written = usage.cached_tokens, usage.cache_write_tokens
    cached = read * (input if cache_read is None else cache_read) + written * (
        input if cache_write is None else cache_write
    )
    return (max(usage.input_tokens - read - written, 0) * input + cached + usage.output_tokens * output) / 1e6


@lru_cache(maxsize=1024)
def _published_model(model: str, provider: str | None) -> "ModelInfo | None":
    """Find a model among those of genai-prices. Gateways put the provider before a slash."""
    import genai_prices

    prefix, _, rest = model.partition("/")
    if provider in _LOCAL_PROVIDERS or prefix in _LOCAL_PROVIDERS:
        return None
    names = (model, provider), (rest, prefix), (model, None), (model.rpartition("/")[2], None), (model, "aws")
    for name, seller in names:
        with suppress(LookupError, ValueError):
            return genai_prices.calc_price(genai_prices.Usage(), name, provider_id=seller).model
    return None


def _published_cost(model: str, provider: str | None, usage: Usage, time: int) -> float | None:
    if (published := _published_model(model, provider)) is None:
        return None
    price = published.get_prices(moment(time))
    # genai-prices takes as long over one request as all else does over three, so the plain case is worked out here.
    is_plain = not (
        usage.cache_write_1h_tokens or usage.input_audio_tokens or usage.output_audio_tokens or usage.web_searches
    )
    if is_plain and _OTHER_CHARGES.isdisjoint(rates := vars(price)) and rates.get("input_mtok") is not None:
        input, output, read, write = (_rate(rates.get(name), usage.input_tokens) for name in _RATES)
        return _at_rates(usage, input or 0, output or 0, read, write)
    import genai_prices

    counts = usage.metrics()
    del counts["total_tokens"]
    counts["cache_read_tokens"] = counts.pop("cached_tokens", 0)
    counts["output_reasoning_tokens"] = counts.pop("reasoning_tokens", 0)
    try:
        return float(price.calc_price(genai_prices.Usage(**counts))["total_price"])
    except ValueError:  # The counts contradict each other.
        return None


def _rate(price: Any, input_tokens: int) -> float | None:
    """A long request pays the rate of its tier for all of its tokens."""
    if hasattr(price, "tiers"):
        price = next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base)
    return None if price is None else float(price)
