"""Trace files: OTLP JSON, Tempo's batches and Jaeger's JSON."""

import base64
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from ledger.formats.drafts import Json, Outbox
from ledger.formats.fields import mapping, text
from ledger.formats.readers.base import FormatReader, MalformedRecordError, objects
from ledger.formats.spans import Span, draft_spans

SPAN_KINDS = (None, "internal", "server", "client", "producer", "consumer")
"""By their number in OTLP."""

_HEX = re.compile(r"[0-9a-fA-F]+")
_RESOURCE_LISTS = ("resourceSpans", "resource_spans", "batches")
_SCOPE_LISTS = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")


class OtlpReader(FormatReader):
    format = "otlp"

    def __init__(self, path: Path, outbox: Outbox) -> None:
        super().__init__(path, outbox)
        self._spans: list[Span] = []

    @staticmethod
    def recognises(record: Any) -> bool:
        return any(isinstance(_unwrapped(record).get(name), list) for name in _RESOURCE_LISTS)

    def add(self, record: Any) -> None:
        if not self.recognises(record):
            raise MalformedRecordError("it holds no spans")
        self._spans += self._parse(record)

    def release(self) -> None:
        self.outbox.nodes += draft_spans(self._spans)
        self._spans = []

    def _parse(self, record: Any) -> list[Span]:
        return otlp_spans(record, self.outbox.left_out)


class JaegerReader(OtlpReader):
    format = "jaeger"

    @staticmethod
    def recognises(record: Any) -> bool:
        traces = mapping(record).get("data", [record])
        return isinstance(traces, list) and any({"traceID", "spans"} <= mapping(each).keys() for each in traces[:1])

    def _parse(self, record: Any) -> list[Span]:
        traces = objects(record.get("data", [record]), "data")
        return _readable((each for trace in traces for each in _jaeger_spans(trace)), self.outbox.left_out)


def otlp_spans(request: Any, left_out: list[str] | None = None) -> list[Span]:
    """The spans of a decoded OTLP JSON export request. Ids may be hex or base64, and enums names or numbers.

    A span that cannot be read adds its cause to `left_out`. If none can be read, this raises.
    """
    return _readable(_otlp_spans(request), [] if left_out is None else left_out)


def _readable(readings: Iterator[Callable[[], Span]], left_out: list[str]) -> list[Span]:
    spans, causes = [], []
    for read in readings:
        try:
            spans.append(read())
        except (MalformedRecordError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            causes.append(f"a span cannot be read: {error}")
    if causes and not spans:
        raise MalformedRecordError(causes[0])
    left_out += causes
    return spans


def _otlp_spans(request: Any) -> Iterator[Callable[[], Span]]:
    for group in _first_list(_unwrapped(request), _RESOURCE_LISTS):
        resource = cache(partial(_attributes, mapping(group.get("resource"))))
        for scoped in _first_list(group, _SCOPE_LISTS):
            scope = text(mapping(scoped.get("scope") or scoped.get("instrumentationLibrary")).get("name"))
            yield from (partial(_otlp_span, span, resource, scope) for span in _span_list(scoped))


def _span_list(owner: Json) -> list[Any]:
    if not isinstance(spans := owner.get("spans") or [], list):
        raise MalformedRecordError("`spans` is not a list")
    return spans


def _unwrapped(record: Any) -> Json:
    """Tempo's and Jaeger's query APIs wrap OTLP in one more object."""
    body = mapping(record)
    return mapping(body.get("trace") or body.get("result")) or body


def _first_list(parent: Json, names: tuple[str, ...]) -> list[Json]:
    return next((objects(parent[name], name) for name in names if name in parent), [])


def _otlp_span(span: Json, resource: Callable[[], Json], scope: str | None) -> Span:
    if "trace_id" in span:  # Protobuf's own field names, which its JSON printers can keep.
        span = {re.sub("_(.)", lambda match: match[1].upper(), name): value for name, value in span.items()}
    status, kind = mapping(span.get("status")), span.get("kind")
    if isinstance(kind, str):
        kind = kind.removeprefix("SPAN_KIND_").lower()
    elif isinstance(kind, int) and 0 <= kind < len(SPAN_KINDS):
        kind = SPAN_KINDS[kind]
    return Span(
        trace_id=_required_id(span, "traceId", 32),
        span_id=_required_id(span, "spanId", 16),
        parent_span_id=_id(span.get("parentSpanId"), 16),
        name=str(span.get("name") or ""),
        start_ns=int(span.get("startTimeUnixNano") or 0),
        end_ns=int(span.get("endTimeUnixNano") or 0),
        failed=status.get("code") in (2, "STATUS_CODE_ERROR"),
        status_message=text(status.get("message")),
        kind=kind if kind in SPAN_KINDS else None,
        attributes=_attributes(span),
        resource=resource(),
        scope=scope,
        events=[_otlp_event(event) for event in objects(span.get("events"), "events")],
        links=[_link(link, "traceId", "spanId", _attributes(link)) for link in objects(span.get("links"), "links")],
    )


def _otlp_event(event: Json) -> Json:
    return {"name": event.get("name"), "time_ns": int(event.get("timeUnixNano") or 0), "attributes": _attributes(event)}


def _link(link: Json, trace: str, span: str, attributes: Json) -> Json:
    """`trace` and `span` are the names that the format gives to a link's two ids."""
    return {"trace_id": _id(link.get(trace), 32), "span_id": _id(link.get(span), 16), "attributes": attributes}


def _id(value: Any, digits: int) -> str | None:
    if not value:
        return None
    if not isinstance(value, str):
        raise MalformedRecordError(f"the id {value!r} is not a string")
    if len(value) > digits or not _HEX.fullmatch(value):
        try:
            decoded = base64.b64decode(value, altchars="-_").hex()
        except ValueError:
            decoded = ""
        if len(decoded) != digits:
            raise MalformedRecordError(f"{value[:80]!r} is not an id of {digits // 2} bytes, in hex or base64")
        value = decoded
    # Jaeger drops leading zeros, and an id of zeros means none.
    return value.lower().zfill(digits) if value.strip("0") else None


def _required_id(span: Json, name: str, digits: int) -> str:
    found = _id(span.get(name), digits)
    if found is None:
        raise MalformedRecordError(f"`{name}` is missing")
    return found


def _attributes(owner: Json, field: str = "attributes") -> Json:
    pairs = owner.get(field)
    if isinstance(pairs, dict):
        return pairs
    return {str(pair.get("key")): _value(pair.get("value")) for pair in objects(pairs, field)}


def _value(typed: Any) -> Any:
    """An OTLP `AnyValue`. Jaeger's values are plain already."""
    if not isinstance(typed, dict):
        return typed
    if "stringValue" in typed:
        return typed["stringValue"]
    for name, value in typed.items():
        if name.startswith(("int", "double")):
            try:
                return int(value) if name.startswith("int") else float(value)
            except (TypeError, ValueError, OverflowError):  # JavaScript writes NaN and the infinities as null.
                return value
        if name.startswith("array"):
            return [_value(item) for item in mapping(value).get("values") or ()]
        return _attributes(mapping(value), "values") if name.startswith("kvlist") else value
    return None


def _jaeger_spans(trace: Json) -> Iterator[Callable[[], Span]]:
    resources = {name: _jaeger_resource(process) for name, process in mapping(trace.get("processes")).items()}
    return (partial(_jaeger_span, span, resources) for span in _span_list(trace))


def _jaeger_span(span: Json, resources: dict[str, Json]) -> Span:
    tags = _attributes(span, "tags")
    references = objects(span.get("references"), "references")
    parent = next((each for each in references if each.get("refType") == "CHILD_OF"), {})
    start = int(span.get("startTime") or 0)
    return Span(
        trace_id=_required_id(span, "traceID", 32),
        span_id=_required_id(span, "spanID", 16),
        parent_span_id=_id(parent.get("spanID") or span.get("parentSpanID"), 16),
        name=str(span.get("operationName") or ""),
        start_ns=start * 1000,
        end_ns=(start + int(span.get("duration") or 0)) * 1000,
        failed=tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR",
        status_message=text(tags.pop("otel.status_description", None)),
        kind=text(tags.pop("span.kind", None)),
        scope=text(tags.pop("otel.scope.name", None)),
        attributes=tags,
        resource=resources.get(str(span.get("processID"))) or _jaeger_resource(span.get("process")),
        events=[_jaeger_event(log) for log in objects(span.get("logs"), "logs")],
        links=[_link(each, "traceID", "spanID", {}) for each in references if each is not parent],
    )


def _jaeger_resource(process: Any) -> Json:
    if not isinstance(process, dict):
        return {}
    return {"service.name": process.get("serviceName")} | _attributes(process, "tags")


def _jaeger_event(log: Json) -> Json:
    fields = _attributes(log, "fields")
    return {"name": fields.pop("event", "log"), "time_ns": int(log.get("timestamp") or 0) * 1000, "attributes": fields}
