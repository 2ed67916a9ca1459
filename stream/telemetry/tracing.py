"""OpenTelemetry spans for each request. They are made after its answer, from the times that its batch has noted."""

import os
import time
from collections.abc import Mapping
from importlib.metadata import version

from rankstream.features.errors import RankstreamError
from rankstream.features.runtime.stats import BatchStats
from rankstream.models.extras import require
from rankstream.ranking.messages.responses import Answer

_EXPORTERS = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
}


def _exporter_module() -> str:
    """The exporter of the protocol that the standard variables name. Python has none for `http/json`."""
    for variable in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        protocol = os.environ.get(variable, "").strip().lower()
        if protocol in _EXPORTERS:
            return _EXPORTERS[protocol]
        if protocol:
            raise RankstreamError(f"{variable} is {protocol!r}; use {' or '.join(_EXPORTERS)}")
    return _EXPORTERS["http/protobuf"]


class Tracer:
    """An exporter over OTLP, which the standard `OTEL_*` variables configure.

    Unless they name a sampler, it records only the requests whose `traceparent` is sampled.
    """

    def __init__(self) -> None:
        sdk, self._api = require("opentelemetry.sdk.trace", "tracing"), require("opentelemetry.trace", "tracing")
        exporter = require(_exporter_module(), "tracing").OTLPSpanExporter()
        resource = require("opentelemetry.sdk.resources", "tracing").Resource
        is_named = "OTEL_SERVICE_NAME" in os.environ or "service.name" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        self._needs_parent = "OTEL_TRACES_SAMPLER" not in os.environ
        self._provider = sdk.TracerProvider(
            resource=resource.create({} if is_named else {"service.name": "rankstream"}), shutdown_on_exit=False
        )
        self._provider.add_span_processor(
            require("opentelemetry.sdk.trace.export", "tracing").BatchSpanProcessor(exporter)
        )
        self._tracer = self._provider.get_tracer("rankstream", version("rankstream"))
        self._propagator = require(
            "opentelemetry.trace.propagation.tracecontext", "tracing"
        ).TraceContextTextMapPropagator()

    def record(
        self,
        headers: Mapping[str, str],
        arrival_ms: int | None,
        answer: Answer,
        stats: BatchStats,
        batch_size: int,
        place: tuple[str, int, int] | None = None,
    ) -> None:
        """Record one request. `place` is its topic, partition and offset, and an HTTP request has none."""
        if self._needs_parent and "traceparent" not in headers:
            return
        api, parent = self._api, self._propagator.extract(headers)
        if self._needs_parent and not api.get_current_span(parent).get_span_context().trace_flags.sampled:
            return
        # The clock of `since` is the same in every process of a machine.
        now_ns = time.time_ns()
        at_ns = now_ns - round((time.perf_counter() - stats.since + sum(stats.seconds.values())) * 1e9)
        arrival_ns = min(at_ns, arrival_ms * 10**6) if arrival_ms else at_ns
        attributes: dict[str, object] = {
            "rankstream.algorithm": answer.algorithm or "",
            "rankstream.status": answer.status,
            "rankstream.batch_size": batch_size,
        }
        if place:
            attributes["messaging.system"], attributes["messaging.destination.name"] = "kafka", place[0]
            attributes["messaging.destination.partition.id"], attributes["messaging.kafka.offset"] = (
                str(place[1]),
                place[2],
            )
        kind = api.SpanKind.CONSUMER if place else api.SpanKind.SERVER
        span = self._tracer.start_span("rank", parent, kind, attributes, start_time=arrival_ns)
        if answer.problem:  # Its message may quote the request, so it stays out of the trace.
            span.set_status(api.StatusCode.ERROR, answer.problem.code)
            span.set_attribute("error.type", answer.problem.code)
        if span.is_recording():
            inside = api.set_span_in_context(span)
            self._tracer.start_span("queue", inside, start_time=arrival_ns).end(at_ns)
            for stage, seconds in stats.seconds.items():
                self._tracer.start_span(stage, inside, start_time=at_ns).end(at_ns := at_ns + int(seconds * 1e9))
        span.end(max(now_ns, at_ns))

    def close(self) -> None:
        """Export the spans that are waiting."""
        self._provider.shutdown()
