"""What a LangChain message says of the request that made it. The handler and LangGraph's saver both read it."""

from collections.abc import Mapping
from typing import Any

from ledger.usage.reading import reply_context, usage_metrics


def reply_of(message: object, output: Mapping[str, Any] | None = None) -> tuple[dict[str, Any], dict[str, str]]:
    """Return metrics and context. `output` is the `llm_output` of the result that holds the message."""
    about = {**(output or {}), **(getattr(message, "response_metadata", None) or {})}
    usage = getattr(message, "usage_metadata", None) or {}
    raw = about.get("token_usage") or about.get("usage")
    raw = raw if isinstance(raw, Mapping) else {}
    # LangChain's own counts leave out a stated cost and other models. It marks an answer from its cache by this cost.
    reported = {name: raw[name] for name in ("cost", "iterations") if name in raw} | dict(usage) if usage else raw
    context = reply_context(
        model=about.get("model_name") or about.get("model"),
        response_id=about.get("id"),
        provider=about.get("model_provider"),
    )
    if isinstance(own_id := getattr(message, "id", None), str):
        context["message_id"] = own_id
    return usage_metrics(reported, cached=usage.get("total_cost") == 0), context
