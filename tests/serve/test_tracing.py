"""Spans, as a collector on loopback receives them."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import (
    add_TraceServiceServicer_to_server,
)

from specray.api.proto.inference_pb2 import GenerateRequest
from specray.api.proto.inference_pb2_grpc import InferenceStub
from tests.support.in_process import InProcessServer
from tests.support.server import Server, wait_for

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@contextlib.contextmanager
def grpc_collector(exports):
    def export(request, context):
        exports.append(request)
        return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    add_TraceServiceServicer_to_server(SimpleNamespace(Export=export), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}"
    server.stop(None)


@contextlib.contextmanager
def http_collector(exports):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        server.shutdown()


@pytest.mark.parametrize("collector", [grpc_collector, http_collector])
def test_spans_continue_the_callers_trace(tiny, collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    exports, parent = [], [("traceparent", f"00-{TRACE}-{CALLER}-01")]

    def received():
        scopes = (s for e in exports for r in e.resource_spans for s in r.scope_spans)
        spans = [span for scope in scopes for span in scope.spans]
        return len(spans) >= 5 and {span.name: span for span in spans}

    with (
        collector(exports) as endpoint,
        InProcessServer(model=tiny, otlp_traces_endpoint=endpoint) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        unsampled = {"traceparent": f"00-{TRACE}-{CALLER}-00"}
        server.http.post("/tokenize", json={"prompt": "hi"}, headers=unsampled)
        body = {"prompt": "a secret prompt", "max_tokens": 7, "ignore_eos": True}
        server.http.post("/v1/completions", json=body, headers=parent)
        assert (
            InferenceStub(channel).Generate.future(GenerateRequest(), metadata=parent).exception()
        )
        spans = wait_for(received, 30, "five spans")
    answered, refused = spans.pop("POST /v1/completions"), spans.pop("gRPC Generate")
    for span in (answered, refused):
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, CALLER)
    attributes = {each.key: each.value for each in answered.attributes}
    assert attributes["gen_ai.usage.output_tokens"].int_value == 7
    assert refused.status.code == refused.status.STATUS_CODE_ERROR != answered.status.code
    assert list(spans) == ["queue", "prefill", "decode"]
    assert {span.parent_span_id for span in spans.values()} == {answered.span_id}
    times = [t for s in spans.values() for t in (s.start_time_unix_nano, s.end_time_unix_nano)]
    times = [answered.start_time_unix_nano, *times, answered.end_time_unix_nano]
    assert times == sorted(times)
    assert "secret" not in str(exports)


@pytest.mark.ray
def test_under_ray_a_json_line_names_the_span_in_the_log_and_in_the_file(
    tiny, tmp_path, monkeypatch
):
    def read_lines(path):
        return [json.loads(line) for line in path.read_text().splitlines() if line.startswith("{")]

    def requests(path):
        return [line for line in read_lines(path) if line["message"] == "request"]

    monkeypatch.setenv("SPECRAY_LOG_FILE", str(file := tmp_path / "file"))
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")  # so only the stop sends the spans
    exports, headers = [], {"traceparent": f"00-{TRACE}-{CALLER}-01", "x-request-id": "mine"}
    with (
        grpc_collector(exports) as endpoint,
        Server(tmp_path, tiny, "--log-format=json", "--otlp-traces-endpoint", endpoint) as server,
    ):
        server.http.post("/v1/completions", json={"prompt": "hi"}, headers=headers)
        (line,) = wait_for(lambda: requests(server.log), 30, "the request's line")
    assert (line["id"], line["trace_id"], line["role"]) == ("mine", TRACE, "gateway")
    assert requests(file) == [line]
    assert {"gateway", "router"} <= {line["role"] for line in read_lines(file)}
    spans = exports[0].resource_spans[0].scope_spans[0].spans
    assert [span.trace_id.hex() for span in spans] == [TRACE] * 4
