"""A task as one OTLP JSON export request, in the `gen_ai.*` and OpenInference conventions."""

from functools import lru_cache
from math import isfinite
from typing import Any

from blake3 import blake3

from ledger.formats.drafts import Json
from ledger.formats.fields import as_text, mapping, present, text
from ledger.formats.readers.otlp import SPAN_KINDS
from ledger.formats.spans import KIND_ATTRIBUTE, UNTIMED_ATTRIBUTE
from ledger.formats.writers.rows import ExportRow, to_json, whole_metric
from ledger.log.events import FAULTY

_OPERATIONS = {"model": "chat", "tool": "execute_tool", "agent": "invoke_agent"}
_OPENINFERENCE_KINDS = {"model": "LLM", "tool": "TOOL", "agent": "AGENT"}
_STATUS_ERROR = 2
_USAGE = {
    "gen_ai.usage.input_tokens": "input_tokens",
    "gen_ai.usage.output_tokens": "output_tokens",
    "gen_ai.usage.cache_read.input_tokens": "cached_tokens",
    "gen_ai.usage.cache_creation.input_tokens": "cache_write_tokens",
    "gen_ai.usage.reasoning.output_tokens": "reasoning_tokens",
}
_PROVIDER_NAMES = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gen_ai",
    "mistral": "mistral_ai",
    "x-ai": "x_ai",
}
"""Where the conventions name a provider otherwise than genai-prices does."""
_OWN_CONTEXT = {
    *("provider", "response_id", "response_model"),
    *("model", "parameters", "prompt", "tools", "call_id", "span_name", "span_kind"),
    *("parent_span_id", "attributes", "resource", "scope", "events", "links"),
}

_SpanRef = tuple[str, str]


def export_request(rows: list[ExportRow], agent: str | None) -> Json:
    """Every node is a span under its caller, or else under one span that stands for the task."""
    root, nodes = rows[0], rows[1:]
    references = _references(rows)
    groups: dict[str, Json] = {}
    spans = [(row, _span(row, references, root)) for row in nodes]
    if not nodes or any(span.get("parentSpanId") == references[root.id][1] for _, span in spans):
        whole = _span(root, references, root) | {"name": root.task_id}
        for field, pick in (("startTimeUnixNano", min), ("endTimeUnixNano", max)):
            whole[field] = pick((span[field] for _, span in spans), key=int, default=whole[field])
        spans.insert(0, (root, whole))
    for row, span in spans:
        resource = mapping(row.context.get("resource")) or {"service.name": agent or "nodeledger"}
        scope = text(row.context.get("scope")) or "nodeledger"
        key = to_json([resource, scope])
        if key not in groups:
            groups[key] = {
                "resource": {"attributes": _attributes(resource | {"nodeledger.task_id": root.task_id})},
                "scopeSpans": [{"scope": {"name": scope}, "spans": []}],
            }
        groups[key]["scopeSpans"][0]["spans"].append(span)
    return {"resourceSpans": list(groups.values())}


def _references(rows: list[ExportRow]) -> dict[str, _SpanRef]:
    """Each node's trace and span id. Only a node that came from a span keeps the ids it has."""
    trace_id = _hex(rows[0].id, 16)
    return {
        row.id: (row.trace_id, row.span_id)
        if "span_name" in row.context and row.trace_id and row.span_id
        else (trace_id, _hex(row.id, 8))
        for row in rows
    }


def _hex(uuid: str, size: int) -> str:
    return blake3(uuid.encode()).hexdigest(size)


def _span(row: ExportRow, references: dict[str, _SpanRef], root: ExportRow) -> Json:
    context = row.context
    trace_id, span_id = references[row.id]
    was_span = span_id == row.span_id
    if was_span or row is root:
        parent = text(context.get("parent_span_id"))
    else:
        caller = references.get(row.caller or "")
        parent = (caller if caller and caller[0] == trace_id else references[root.id])[1]
    linked = [references[used] for used in (*row.uses, row.merged) if used in references]
    if row.trace_id and row.span_id and not was_span:
        linked.append((row.trace_id, row.span_id))
    links = [{"traceId": trace, "spanId": span} for trace, span in linked]
    kind = SPAN_KINDS.index("client" if row.kind == "model" else "internal")
    start = row.start or row.end or root.start or 0
    return {
        "traceId": trace_id,
        "spanId": span_id,
        "name": text(context.get("span_name")) or row.name,
        "kind": SPAN_KINDS.index(context["span_kind"]) if context.get("span_kind") in SPAN_KINDS[1:] else kind,
        "startTimeUnixNano": str(start * 1000),
        "endTimeUnixNano": str(max(row.end or 0, start) * 1000),
        "attributes": _attributes(_described(row) | mapping(context.get("attributes"))),
        "status": {"code": _STATUS_ERROR, "message": row.error or row.status} if row.status in FAULTY else {},
    } | present(
        parentSpanId=parent,
        events=[_event(event) for event in context.get("events", ())] if was_span else None,
        links=links + ([_link(link) for link in context.get("links", ())] if was_span else []),
    )


def _described(row: ExportRow) -> Json:
    context, is_tool = row.context, row.kind == "tool"
    given = to_json(row.arguments) if row.arguments else None
    result = row.result if row.result is None or isinstance(row.result, str) else to_json(row.result)
    attributes = {
        "gen_ai.operation.name": _OPERATIONS.get(row.kind),
        "openinference.span.kind": _OPENINFERENCE_KINDS.get(row.kind, "CHAIN"),
        "gen_ai.agent.name": row.agent,
        "gen_ai.provider.name": _provider(context) if row.kind == "model" else context.get("provider"),
        "gen_ai.request.model": context.get("model"),
        "gen_ai.response.model": context.get("response_model"),
        "gen_ai.response.id": context.get("response_id"),
        "gen_ai.system_instructions": as_text(context.get("prompt")) or None,
        "gen_ai.tool.definitions": as_text(context.get("tools")) or None,
        "gen_ai.tool.name": row.name if is_tool else None,
        "gen_ai.tool.call.id": context.get("call_id"),
        "gen_ai.tool.call.arguments" if is_tool else "input.value": given,
        "gen_ai.tool.call.result" if is_tool else "output.value": result,
        **{attribute: whole_metric(row.metrics, name) for attribute, name in _USAGE.items()},
        KIND_ATTRIBUTE: row.kind,
        "nodeledger.id": row.id,
        "nodeledger.node_id": row.node_id,
        "nodeledger.parent": row.parent,
        "nodeledger.status": row.status,
        UNTIMED_ATTRIBUTE: row.time_unknown or None,
    }
    attributes |= {f"gen_ai.request.{name}": value for name, value in mapping(context.get("parameters")).items()}
    attributes |= {f"nodeledger.metrics.{name}": value for name, value in row.metrics.items()}
    attributes |= {f"nodeledger.baggage.{name}": value for name, value in row.baggage.items()}
    return attributes | {f"nodeledger.context.{name}": context[name] for name in context if name not in _OWN_CONTEXT}


def _provider(context: Json) -> str:
    """The conventions require one. Where none was recorded, it is the maker of the model."""
    name = text(context.get("provider")) or _maker(text(context.get("response_model") or context.get("model")) or "")
    return _PROVIDER_NAMES.get(name, name)


@lru_cache
def _maker(model: str) -> str:
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider(model.rpartition("/")[2].lower(), None, None).id
    except LookupError:
        return "unknown"


def _event(event: Json) -> Json:
    attributes = _attributes(event["attributes"])
    return {"name": event["name"], "timeUnixNano": str(event["time_ns"]), "attributes": attributes}


def _link(link: Json) -> Json:
    return {"traceId": link["trace_id"], "spanId": link["span_id"], "attributes": _attributes(link["attributes"])}


def _attributes(values: Json) -> list[Json]:
    return [{"key": name, "value": _any_value(value)} for name, value in values.items() if value is not None]


def _any_value(value: Any) -> Json:
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return {"intValue": str(value)}
    if isinstance(value, float) and isfinite(value):
        return {"doubleValue": value}
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return {"arrayValue": {"values": [_any_value(item) for item in value]}}
    return {"stringValue": to_json(value)}
