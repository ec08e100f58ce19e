"""OpenTelemetry spans for requests. They need the `otel` extra, so this is imported only if they are on."""

import os
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import graphmill_engine as gm


class Traces:
    """Spans are made from a request's timings once it is over, so nothing else need know of them."""

    def __init__(self) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "graphmill")})
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("graphmill")

    def record(
        self, line: Mapping[str, Any], headers: Mapping[bytes, bytes], outcome: gm.Outcome | None, evaluated: float
    ) -> str:
        """Record the request that a log line describes, and return the trace's id.

        `evaluated` is when the outcome arrived, by `time.monotonic`.
        """
        end = line["time"]
        if line["method"] == "gRPC":
            title, failed = line["route"].lstrip("/"), line["status"] in ("INTERNAL", "UNAVAILABLE")
            attributes = {"rpc.system.name": "grpc", "rpc.method": title, "rpc.response.status_code": line["status"]}
        else:
            title, failed = f"{line['method']} {line['route']}", line["status"] >= 500
            attributes = {
                "http.request.method": line["method"],
                "http.route": line["route"],
                "http.response.status_code": line["status"],
                "url.path": line["path"],
            }
        attributes["graphmill.request_id"] = line["requestId"]
        attributes |= {f"graphmill.{key}": line[key] for key in ("model", "version", "device") if key in line}
        span = self._tracer.start_span(
            title,
            propagate.extract({name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()}),
            trace.SpanKind.SERVER,
            attributes,
            start_time=_nanoseconds(end - line["seconds"]),
        )
        if failed:
            span.set_status(trace.StatusCode.ERROR)
        if outcome:
            finished = time.time() - (time.monotonic() - evaluated)
            began = finished - outcome.compute_seconds
            parent = trace.set_span_in_context(span)
            for name, start, stop in (("queue", began - outcome.queue_seconds, began), ("compute", began, finished)):
                child = self._tracer.start_span(name, parent, start_time=_nanoseconds(start))
                child.set_attribute("graphmill.batch_size", outcome.batch_size)
                child.end(_nanoseconds(stop))
        span.end(_nanoseconds(end))
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
