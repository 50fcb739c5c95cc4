"""What /metrics reports. Names that begin `vllm:` mean what they mean in vLLM, so its dashboards work."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from moray_coordinator import __version__
from moray_coordinator.errors import (
    GenerationFailed,
    InvalidRequest,
    Overloaded,
    RequestError,
    Unavailable,
    UnknownModel,
)
from moray_worker.scheduling.pools import PAGE_TOKENS

if TYPE_CHECKING:
    from moray_coordinator.replicas.pool import ReplicaPool

_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_CAUSES = {
    InvalidRequest: "invalid",
    UnknownModel: "unknown_model",
    Overloaded: "overloaded",
    Unavailable: "unavailable",
    GenerationFailed: "generation",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between one token of a reply and the next.",
    "request_time_per_output_token_seconds": "A reply's mean time between tokens.",
    "e2e_request_latency_seconds": "From a request's arrival to its last token.",
    "request_queue_time_seconds": "A request's wait for room in the engine.",
    "request_prefill_time_seconds": "From the end of that wait to the first token.",
    "request_decode_time_seconds": "From a reply's first token to its last.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in a reply.",
    "iteration_tokens_total": "Tokens in one step of the engine.",
}


class Histogram:
    """Unlike prometheus_client's, it takes many equal values in one call, and no lock."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self.total += value * times

    def buckets(self) -> Iterator[tuple[str, int]]:
        so_far = 0
        for bound, count in zip([*map(float, self._bounds), "+Inf"], self._counts, strict=True):
            so_far += count
            yield str(bound), so_far


class Metrics:
    def __init__(self, model_name: str, pool: "ReplicaPool") -> None:
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.successes = Counter({"stop": 0, "length": 0, "abort": 0})
        self.failures = Counter(dict.fromkeys(_CAUSES.values(), 0))
        self.histograms = {
            name: Histogram(_SECONDS if "seconds" in name else _TOKENS) for name in _HISTOGRAMS
        }
        self._model_name = model_name
        self._pool = pool

    def count_failure(self, error: RequestError) -> None:
        self.failures[next((_CAUSES[kind] for kind in type(error).__mro__ if kind in _CAUSES), "other")] += 1

    def render(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)  # type: ignore[arg-type]

    def collect(self) -> Iterator[Any]:
        from prometheus_client import Metric

        families: dict[str, Metric] = {}
        for kind, name, meaning, value, labels in (*self._request_series(), *self._replica_series()):
            family = families.get(name) or families.setdefault(name, Metric(name, meaning, kind))
            labels = {"model_name": self._model_name, "engine": "0"} | labels
            if isinstance(value, Histogram):
                for bound, count in value.buckets():
                    family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
                family.add_sample(f"{name}_count", labels, count)
                family.add_sample(f"{name}_sum", labels, value.total)
            else:
                family.add_sample(f"{name}_total" if kind == "counter" else name, labels, value)
        yield from families.values()

    def _request_series(self) -> Iterator[tuple[str, str, str, Any, dict[str, str]]]:
        yield "counter", "vllm:prompt_tokens", "Prompt tokens processed.", self.prompt_tokens, {}
        yield "counter", "vllm:generation_tokens", "Tokens generated.", self.generation_tokens, {}
        for reason, count in self.successes.items():
            yield "counter", "vllm:request_success", "Replies that ended.", count, {"finished_reason": reason}
        for cause, count in self.failures.items():
            yield "counter", "moray:request_failures", "Calls that failed.", count, {"cause": cause}
        for name, meaning in _HISTOGRAMS.items():
            yield "histogram", f"vllm:{name}", meaning, self.histograms[name], {}
        yield "gauge", "moray:replicas_ready", "Replicas that can serve.", len(self._pool.links), {}
        yield "gauge", "moray:build_info", "Moray's version.", 1, {"version": __version__}

    def _replica_series(self) -> Iterator[tuple[str, str, str, Any, dict[str, str]]]:
        for index, link in enumerate(self._pool.links):
            beat, engine = link.watchdog.heartbeat, {"engine": str(index)}
            usage = 1 - beat.free_pages / beat.total_pages if beat.total_pages else 0
            pages = {"block_size": str(PAGE_TOKENS), "num_gpu_blocks": str(beat.total_pages)}
            slots = beat.total_slots - beat.free_slots
            yield (
                "gauge",
                "vllm:num_requests_running",
                "Requests in the engine's steps.",
                beat.running,
                engine,
            )
            yield "gauge", "vllm:num_requests_waiting", "Requests waiting for room.", beat.waiting, engine
            yield "gauge", "vllm:kv_cache_usage_perc", "The KV cache's share in use, 0 to 1.", usage, engine
            yield "gauge", "vllm:cache_config_info", "The KV cache's size.", 1, engine | pages
            yield (
                "counter",
                "vllm:num_preemptions",
                "Requests put back in the queue.",
                beat.preemptions,
                engine,
            )
            yield "gauge", "moray:state_slots_used", "State slots in use.", slots, engine
            yield "gauge", "moray:state_slots", "State slots in all.", beat.total_slots, engine
            for operation, kernel in sorted(link.info.kernels.items()):
                chosen = {"operation": operation, "kernel": kernel}
                yield "gauge", "moray:kernel_info", "The kernels chosen.", 1, engine | chosen
