"""Each call as an OpenTelemetry span, when the program has set up an SDK."""

from functools import cache

from opentelemetry import trace

from ledger.log.ids import format_id
from ledger.recording.call import Call

TRACER_NAME = "nodeledger"
_IDLE = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)


@cache
def _tracer(provider: trace.TracerProvider) -> trace.Tracer | None:
    return None if isinstance(provider, _IDLE) else provider.get_tracer(TRACER_NAME)


def start_span(call: Call) -> None:
    """Spans leave the program unmasked, so they hold no values and no error messages."""
    if tracer := _tracer(trace.get_tracer_provider()):
        attributes = {
            "nodeledger.node": call.id,
            "nodeledger.task": format_id(call.sink.id),
            "nodeledger.kind": call.definition.kind,
        }
        span = call.span = tracer.start_span(call.name, attributes=attributes, start_time=call.started * 1000)
        span.add_event("before_call")
        if (context := span.get_span_context()).is_valid:
            call.trace_id, call.span_id = context.trace_id.to_bytes(16), context.span_id.to_bytes(8)


def end_span(call: Call, span: trace.Span) -> None:
    if call.error and call.status in ("failed", "timeout"):
        span.set_attribute("error.type", call.error["type"])
        span.set_status(trace.StatusCode.ERROR)
    span.add_event("after_call", {"nodeledger.status": call.status}, call.ended * 1000)
    span.end(call.ended * 1000)
