"""What the ledger understands of metrics: token counts, and which values add up along a path."""

import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, TypeGuard

from ledger.errors import InvalidInputError
from ledger.values.names import normalise_field

TOTALS = ("total_tokens", "token_used", "tokens_used", "tokens")
_PARTS = ("input_tokens", "output_tokens", "prompt_tokens", "completion_tokens")
MOST_TOKENS = 2**40
_ADDS_UP = re.compile(r"(?:^|_)(?:tokens?|duration|elapsed|latency)(?:_|$)")
_IS_A_RATE_OR_LIMIT = re.compile(r"(?:^|_)(?:per|max|min|avg|mean|limit|rate|ratio|first)(?:_|$)")


def is_number(value: object) -> TypeGuard[float]:
    """NumPy's numbers are, and NaN is not."""
    if value is None or type(value) is int:  # The usual cases, without the slow check against `Real`.
        return value is not None
    return isinstance(value, int | float | Real) and not isinstance(value, bool) and value == value


def tokens_of(metrics: Mapping[str, Any]) -> int:
    if not isinstance(metrics, Mapping):
        raise InvalidInputError(f"metrics must be a mapping, not {type(metrics).__name__}")
    counts = {
        name: int(value)
        for name in (*TOTALS, *_PARTS)
        if is_number(value := metrics.get(name)) and 0 <= value < MOST_TOKENS
    }
    return next((counts[name] for name in TOTALS if name in counts), sum(counts.values()))


def stated_duration(metrics: object) -> int | None:
    """Return the microseconds that metrics give a node, such as one added by hand, whose own times show none."""
    stated = metrics.get("duration_ms") if isinstance(metrics, Mapping) else None
    return round(stated * 1000) or None if is_number(stated) and 0 < stated < MOST_TOKENS else None


def along_path(steps: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Sum tokens and durations. Of any other metric, keep the last value."""
    combined: dict[str, Any] = {}
    for metrics in steps:
        for name, value in metrics.items():
            words = normalise_field(str(name))
            adds_up = _ADDS_UP.search(words) and not _IS_A_RATE_OR_LIMIT.search(words)
            if not adds_up or not is_number(combined.get(name)):
                combined[name] = value
            elif is_number(value):
                combined[name] += value
    return combined
