"""What the fields of a LangChain message say of the request that made it, live or as a LangGraph thread stored them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json

from ledger.log.events import Event, NodeAdded
from ledger.tasks.tree import GRAPH_KEY
from ledger.usage.reading import reply_context, usage_metrics

Reply = tuple[dict[str, Any], dict[str, str]]
"""Metrics and context."""
_NOT_STEPS = ("input", "__start__", "fork")
"""The graph's input may hold replies that were paid for elsewhere."""


def is_early_checkpoint(event: Event) -> bool:
    """Release 0.1.0 gave a graph's steps no times and no `reply` nodes. Their usage is only in what they wrote."""
    call = event.body
    if type(call) is not NodeAdded or call.ended or call.agent != "langgraph" or call.name in _NOT_STEPS:
        return False
    return (call.key or b"").startswith(GRAPH_KEY) and "state" in event.blobs and "output" in event.blobs


def replies_written(output: bytes) -> list[Reply]:
    """Return the replies that a step's records were the first to hold."""
    with suppress(DecodeError, RecursionError, LookupError, TypeError, ValueError, AttributeError):
        records: Any = json.decode(output) if b'"usage_metadata":{' in output else []
        items = [item for record in (records if isinstance(records, list) else [records]) for item in record["new"]]
        models = [item["value"] for item in items if type(item) is dict and item.get("$type") == "model"]
        return [reply_in(fields) for fields in models if fields.get("usage_metadata")]
    return []


def reply_in(fields: Mapping[str, Any], output: Mapping[str, Any] | None = None) -> Reply:
    about = {**(output or {}), **(fields.get("response_metadata") or {})}
    usage = fields.get("usage_metadata") or {}
    raw = about.get("token_usage") or about.get("usage")
    raw = raw if isinstance(raw, Mapping) else {}
    # LangChain's own counts leave out a stated cost and other models. It marks an answer from its cache by this cost.
    reported = {name: raw[name] for name in ("cost", "iterations") if name in raw} | dict(usage) if usage else raw
    context = reply_context(
        model=about.get("model_name") or about.get("model"),
        response_id=about.get("id"),
        provider=about.get("model_provider"),
    )
    if isinstance(own_id := fields.get("id"), str):
        context["message_id"] = own_id
    return usage_metrics(reported, cached=usage.get("total_cost") == 0), context
