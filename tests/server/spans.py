"""OTLP requests, built with the protocol's own classes."""

import base64

from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common._internal import _encode_attributes
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

PROTOBUF = {"content-type": "application/x-protobuf"}
START = 1_780_000_000 * 10**9


def span(number, trace=1, task=None, attributes=None, **fields):
    attributes = (attributes or {}) | ({"nodeledger.task": task} if task else {})
    return Span(
        trace_id=trace.to_bytes(16),
        span_id=number.to_bytes(8),
        name=f"span-{number}",
        start_time_unix_nano=START + number * 1000,
        end_time_unix_nano=START + number * 1000 + 5000,
        attributes=_encode_attributes(attributes),
        **fields,
    )


def export(*spans, service="service"):
    resource = {"attributes": _encode_attributes({"service.name": service})}
    return ExportTraceServiceRequest(resource_spans=[{"resource": resource, "scope_spans": [{"spans": spans}]}])


def otlp_json(request):
    """OTLP differs from protobuf's own JSON: ids are hex, and enums are numbers."""

    def with_hex_ids(value):
        if isinstance(value, dict):
            return {k: base64.b64decode(v).hex() if k.endswith("Id") else with_hex_ids(v) for k, v in value.items()}
        return [with_hex_ids(item) for item in value] if isinstance(value, list) else value

    return with_hex_ids(MessageToDict(request, use_integers_for_enums=True))


async def send(client, request, headers=None):
    return await client.post("/v1/traces", content=request.SerializeToString(), headers=PROTOBUF | (headers or {}))
