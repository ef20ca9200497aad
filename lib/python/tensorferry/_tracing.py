"""The gateway's exporter. It reads spans from its standard input, and sends them by OTLP."""

from __future__ import annotations

import json
import os
import signal
import socket
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

import tensorferry

_LARGEST_PACKET = 1 << 18
_SECONDS_TO_FLUSH = 5
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)


class _GivenIds(IdGenerator):  # type: ignore[misc]
    """Handlers and other spans already know each span by its id."""

    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


def _exporter() -> Any:
    general = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"
    protocol = (os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or general).strip()
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter
    elif protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter
    else:
        raise SystemExit(f"OTEL_EXPORTER_OTLP_PROTOCOL is grpc or http/protobuf, not {protocol!r}")
    return trace_exporter.OTLPSpanExporter()


def _record(tracer: Any, ids: _GivenIds, span: dict[str, Any], parent: int) -> None:
    ids.span_id = span["id"]
    within = trace.NonRecordingSpan(trace.SpanContext(ids.trace_id, parent, True, _SAMPLED))
    made = tracer.start_span(
        span["name"],
        trace.set_span_in_context(within),
        trace.SpanKind.SERVER if span["is_server"] else trace.SpanKind.INTERNAL,
        {f"tensorferry.{key}": value for key, value in span["attributes"].items()},
        start_time=span["start"],
    )
    if span["error"]:
        made.set_status(trace.StatusCode.ERROR, span["error"])
    made.end(span["end"])


def main() -> None:
    # It ends after the gateway, whose last requests have spans too.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    resource = Resource.create()
    if resource.attributes["service.name"].startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "tensorferry"}))
    ids = _GivenIds()
    provider = TracerProvider(ALWAYS_ON, resource, id_generator=ids)
    provider.add_span_processor(BatchSpanProcessor(_exporter()))
    tracer = provider.get_tracer("tensorferry", tensorferry.__version__)

    gateway = socket.socket(fileno=0)
    gateway.send(b"!")
    while packet := gateway.recv(_LARGEST_PACKET):
        report = json.loads(packet)
        ids.trace_id = int(report["trace"], 16)
        own, *children = report["spans"]
        _record(tracer, ids, own, int(report["parent"] or "0", 16))
        for child in children:
            _record(tracer, ids, child, own["id"])
    signal.alarm(_SECONDS_TO_FLUSH)  # The collector may be down, and the gateway is gone.
    provider.shutdown()
