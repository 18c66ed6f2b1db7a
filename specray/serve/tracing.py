"""OpenTelemetry spans. They are made from a request's record once it has ended."""

import os
import time

from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from specray.api.record import CANCELLED, RequestRecord

_FLUSH_TIMEOUT_MS = 2000
_TOKEN_ATTRIBUTES = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "drafted_tokens": "specray.drafted_tokens",
    "accepted_tokens": "specray.accepted_tokens",
}


class SpanWriter:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME", "specray")})
        self._provider = TracerProvider(resource=resource)  # not the global one, which Ray may use
        self._provider.add_span_processor(BatchSpanProcessor(_open_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("specray")

    def write(self, record: RequestRecord) -> str:
        """Returns the trace's id. Another thread sends the spans."""
        offset_s = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return round(1e9 * (moment + offset_s))

        caller = TraceContextTextMapPropagator().extract(record.trace_headers)
        span = self._tracer.start_span(
            record.route, caller, SpanKind.SERVER, start_time=nanoseconds(record.arrived_at)
        )
        span.set_attributes({"gen_ai.request.id": record.id, "specray.outcome": record.outcome})
        if record.model:
            span.set_attribute("gen_ai.request.model", record.model)
        for name, count in record.count_tokens().items():
            span.set_attribute(_TOKEN_ATTRIBUTES[name], count)
        if record.error and record.error != CANCELLED:
            span.set_attribute("error.type", record.error)
            span.set_status(StatusCode.ERROR)
        for name, start, end in [
            ("queue", record.queued_at, record.admitted_at),
            ("prefill", record.admitted_at, record.first_token_at),
            ("decode", record.first_token_at, record.ended_at),
        ]:
            if start is not None:
                parent, begun = set_span_in_context(span), nanoseconds(start)
                phase = self._tracer.start_span(name, parent, start_time=begun)
                phase.end(nanoseconds(end or record.ended_at))
        span.end(nanoseconds(record.ended_at))
        return format_trace_id(span.get_span_context().trace_id)

    def flush(self) -> None:
        self._provider.force_flush(_FLUSH_TIMEOUT_MS)


def _open_exporter(endpoint: str) -> SpanExporter:
    """OTLP over HTTP always has a path, and over gRPC never."""
    if endpoint.rstrip("/").endswith("/v1/traces"):
        return over_http.OTLPSpanExporter(endpoint)
    return over_grpc.OTLPSpanExporter(endpoint, insecure=endpoint.startswith("grpc://") or None)
