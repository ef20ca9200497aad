"""Traces, as a collector gets them by OTLP."""

import contextlib
import http.server
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from helpers import eventually
from services import fails, stage

TRACE, CLIENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SAMPLED = f"00-{TRACE}-{CLIENT}-01"
X = {"x": np.ones(1 << 20, np.uint8)}
ON = {"tracing": True}


class Collector(services.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for batch in request.resource_spans:
            assert attributes(batch.resource)["service.name"] == "tensorferry"
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def named(self, name):
        eventually(lambda: any(span.name == name for span in self.spans))
        return [span for span in self.spans if span.name == name]

    def children(self, parent):
        found = [span for span in self.spans if span.parent_span_id == parent.span_id]
        return sorted(found, key=lambda span: span.end_time_unix_nano)


def attributes(span):
    return {
        one.key.removeprefix("tensorferry."): one.value.string_value or one.value.int_value
        for one in span.attributes
    }


@contextlib.contextmanager
def by_grpc(collector):
    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield port
    server.stop(0).wait()


@contextlib.contextmanager
def by_http(collector):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def collector(request, monkeypatch):
    collector, protocol = Collector(), getattr(request, "param", "grpc")
    with (by_grpc if protocol == "grpc" else by_http)(collector) as port:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield collector


def stop(site):
    """Every span has been exported after this."""
    site.await_rest()
    assert site.gateway.stop() == 0


@pytest.mark.parametrize("collector", ["grpc", "http/protobuf"], indirect=True)
def test_a_graph_gives_one_trace(site, collector):
    client = site.serve(
        stage("ears", "delay", "$client", options={"time": "50ms"}),
        stage("eyes", "handlers:grow", "$client"),
        stage("think", "handlers:describe", ["ears", "eyes"], join=True),
        gateway=ON,
    )
    reply = client.infer("p", X, traceparent=SAMPLED, request_id="r\n1", parameters={"size": 8})
    stages = {name: collector.named(f"stage {name}")[0] for name in ("ears", "eyes", "think")}
    stop(site)

    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    [root] = collector.named("infer p")
    assert (root.parent_span_id.hex(), root.kind) == (CLIENT, root.SPAN_KIND_SERVER)
    assert attributes(root).items() >= {"request_id": "r\\x0a1", "status": "OK"}.items()
    below = sorted(span.name for span in collector.children(root))
    assert below == ["stage ears", "stage eyes", "stage think", "transfer"]
    for name, sources in {
        "ears": ["$client"],
        "eyes": ["$client"],
        "think": ["ears", "eyes"],
    }.items():
        parts = [span for span in collector.children(stages[name]) if span.name != "end"]
        assert [span.name for span in parts] == ["transfer"] * len(sources) + ["queue", "handler"]
        assert sorted(attributes(span)["from"] for span in parts[:-2]) == sources
        for span in parts:
            assert (
                stages[name].start_time_unix_nano
                <= span.start_time_unix_nano
                <= span.end_time_unix_nano
                <= stages[name].end_time_unix_nano
            )
    transfer, _, handler = collector.children(stages["ears"])[:3]
    assert attributes(transfer) == {"from": "$client", "path": "shm", "bytes": 1 << 20}
    assert handler.end_time_unix_nano - handler.start_time_unix_nano >= 50e6

    told = json.loads(reply["facts"].strings().item())["traceparent"]
    assert told == f"00-{TRACE}-{stages['think'].span_id.hex()}-01"


def test_a_failure_marks_its_stage_and_the_request(site, collector):
    client = site.serve(stage("a", "handlers:fail_when_told"), stage("b"), gateway=ON)
    outputs = iter(client.stream("p", X))
    next(outputs)  # A stage that the request has not reached yet would have no span.
    (site.directory / "go").touch()
    with fails("INTERNAL"):
        next(outputs)
    [root], [first], [second] = map(collector.named, ["infer p", "stage a", "stage b"])
    stop(site)
    assert root.parent_span_id == b""
    assert "as told" in root.status.message
    assert [span.status.code for span in (root, first, second)] == [2, 2, 0]
    assert [span.name for span in collector.children(first)] == ["transfer", "queue", "handler"]


def test_only_the_first_spans_of_a_stream_are_kept(site, collector):
    client = site.serve(stage("a", "handlers:count"), stage("b"), gateway=ON)
    assert len(list(client.stream("p", X, parameters={"n": 100}))) == 100
    [span] = collector.named("stage b")
    stop(site)
    assert attributes(span)["handler.count"] == 100
    assert [child.name for child in collector.children(span)].count("handler") == 32


def test_what_is_not_sampled_passes_unchanged(site, collector):
    client = site.serve(stage("a", "handlers:describe"), gateway=ON | {"trace_one_in": 0})
    for given in (SAMPLED[:-1] + "0", None):
        facts = json.loads(client.infer("p", X, traceparent=given)["facts"].strings().item())
        assert facts["traceparent"] == (given or "")
    client.infer("p", X, traceparent=SAMPLED, request_id="last")
    stop(site)
    assert [attributes(span)["request_id"] for span in collector.named("infer p")] == ["last"]


def test_an_exporter_that_hangs_or_dies_holds_up_no_request(site, collector):
    client = site.serve(stage("a", "handlers:count"), stage("b"), gateway=ON)
    pid = site.gateway.popen.pid
    exporter = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
    os.kill(exporter, signal.SIGSTOP)

    def fills_the_socket():
        # Streams make the most spans for the time that they take.
        streams = [client.stream("p", X, parameters={"n": 32}) for _ in range(20)]
        assert all(len(list(stream)) == 32 for stream in streams)
        return "dropping spans" in site.gateway.log

    eventually(fills_the_socket)
    os.kill(exporter, signal.SIGKILL)
    site.gateway.expect("is started again")
    client.infer("p", X, parameters={"n": 1}, traceparent=SAMPLED)
    eventually(lambda: any(span.trace_id.hex() == TRACE for span in collector.spans))


def test_an_exporter_that_cannot_start_is_named(site, monkeypatch):
    site.define(stage("a"), gateway=ON)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "udp")
    assert "grpc or http/protobuf, not 'udp'" in site.refusal("gateway")
