"""An OpenTelemetry span for each reply, with vLLM's names. It needs the `otel` extra."""

import importlib
import os
import time

from moray_coordinator import __version__
from moray_coordinator.caller import trace_headers
from moray_coordinator.metrics import Outcome
from moray_worker.contract.errors import StartupError
from moray_worker.contract.request import Request

_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}
_QUEUED_SPANS = 2**15  # Every open request may end in one step.
_EXPORT_SECONDS = 5  # An absent collector delays a stop by this much.


class Tracer:
    def __init__(self, endpoint: str, model_name: str) -> None:
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
        if protocol not in _EXPORTERS:
            raise StartupError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be {' or '.join(_EXPORTERS)}")
        try:
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            module = f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter"
            exporter = importlib.import_module(module).OTLPSpanExporter
        except ImportError:
            raise StartupError("--otlp-traces-endpoint needs `pip install 'moray-serve[otel]'`") from None
        options = {"insecure": not endpoint.startswith("https://")} if protocol == "grpc" else {}
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "moray")})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter(endpoint, timeout=_EXPORT_SECONDS, **options), _QUEUED_SPANS)
        )
        self._tracer = self._provider.get_tracer("moray", __version__)
        self._model_name = model_name

    def began(self, request: Request) -> None:
        """The whole span is written at its end."""

    def ended(self, request: Request, outcome: Outcome) -> None:
        from opentelemetry.trace import SpanKind, StatusCode
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        sampling, first_token = request.sampling, outcome.first_token_seconds
        attributes: dict[str, str | float] = {
            "request.id": request.label,
            "request.n": sampling.n,
            "request.max_tokens": request.max_tokens,
            "request.temperature": sampling.temperature,
            "request.top_p": sampling.top_p,
            "response.model": self._model_name,
            "usage.prompt_tokens": len(request.prompt),
            "usage.completion_tokens": outcome.tokens,
            "latency.e2e": outcome.seconds,
        }
        if first_token is not None:
            attributes |= {
                "latency.time_in_queue": outcome.queued_seconds,
                "latency.time_to_first_token": first_token,
                "latency.time_in_model_prefill": max(0.0, first_token - outcome.queued_seconds),
                "latency.time_in_model_decode": outcome.seconds - first_token,
                "latency.time_in_model_inference": max(0.0, outcome.seconds - outcome.queued_seconds),
            }
        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(trace_headers.get() or {}),
            SpanKind.SERVER,
            {f"gen_ai.{name}": value for name, value in attributes.items()},
            start_time=time.time_ns() - round(outcome.seconds * 1e9),
        )
        span.set_attribute("gen_ai.response.finish_reasons", [outcome.reason])
        if outcome.reason == "error":
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Sends the spans that are left."""
        self._provider.shutdown()
