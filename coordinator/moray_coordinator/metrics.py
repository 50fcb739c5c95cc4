"""What /metrics reports. Names that begin `vllm:` mean what they mean in vLLM, so its dashboards work."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from moray_coordinator import __version__
from moray_coordinator.errors import (
    GenerationFailed,
    InvalidRequest,
    Overloaded,
    RequestError,
    Unavailable,
    UnknownModel,
)
from moray_coordinator.histogram import TOKEN_BOUNDS, Histogram
from moray_coordinator.replicas.pool import ReplicaPool
from moray_worker.contract.settings import PAGE_TOKENS

_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 1.5, 2, 3, 5, 7.5)]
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
}
_MEANINGS = {
    "counter": {
        "vllm:prompt_tokens": "Prompt tokens, cached ones included.",
        "vllm:generation_tokens": "Tokens generated.",
        "vllm:request_success": "Replies that ended, by finish reason.",
        "vllm:num_preemptions": "Requests put back in the queue for lack of memory.",
        "vllm:prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
        "vllm:prefix_cache_hits": "Prompt tokens found in the prefix cache.",
        "moray:request_failures": "Calls that failed, by cause.",
        "moray:replica_losses": "Replicas that died or hung.",
        "moray:requests_moved": "Requests that left a lost or drained replica, to resume on another.",
    },
    "gauge": {
        "vllm:num_requests_running": "Requests in the engine's steps.",
        "vllm:num_requests_waiting": "Requests waiting for room.",
        "vllm:kv_cache_usage_perc": "The KV cache's share in use, from 0 to 1.",
        "vllm:cache_config_info": "The KV cache's size.",
        "moray:replicas_ready": "Replicas that can serve.",
        "moray:requests_held": "Requests waiting for a replica.",
        "moray:state_slots": "State slots in all.",
        "moray:state_slots_used": "State slots that requests hold.",
        "moray:prefix_snapshots": "State snapshots that the prefix cache holds.",
        "moray:kernel_info": "The kernel chosen for each operation.",
        "moray:build_info": "Moray's version.",
    },
    "histogram": {
        "vllm:iteration_tokens_total": "Tokens in one step of the engine.",
        **{f"vllm:{name}": meaning for name, meaning in _HISTOGRAMS.items()},
    },
}

Series = tuple[str, Any, dict[str, str]]  # Name, value and labels.


class Metrics:
    def __init__(self, model_name: str, pool: ReplicaPool) -> None:
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.successes = Counter({"stop": 0, "length": 0, "abort": 0})
        self.failures = Counter(dict.fromkeys(_CAUSES.values(), 0))
        self.histograms = {
            name: Histogram(_SECONDS if "seconds" in name else TOKEN_BOUNDS) for name in _HISTOGRAMS
        }
        self.between_tokens = self.histograms["inter_token_latency_seconds"]
        self._model_name = model_name
        self._pool = pool

    def count_start(self, prompt_tokens: int, seconds: float, queued_seconds: float) -> None:
        self.prompt_tokens += prompt_tokens
        self.histograms["request_prompt_tokens"].observe(prompt_tokens)
        self.histograms["time_to_first_token_seconds"].observe(seconds)
        self.histograms["request_queue_time_seconds"].observe(queued_seconds)
        self.histograms["request_prefill_time_seconds"].observe(max(0, seconds - queued_seconds))

    def count_end(self, reason: str, tokens: int, seconds: float, decode_seconds: float) -> None:
        self.successes["stop" if reason == "tool_calls" else reason] += 1
        self.histograms["request_generation_tokens"].observe(tokens)
        self.histograms["e2e_request_latency_seconds"].observe(seconds)
        self.histograms["request_decode_time_seconds"].observe(decode_seconds)
        if tokens > 1:
            self.histograms["request_time_per_output_token_seconds"].observe(decode_seconds / (tokens - 1))

    def count_failure(self, error: RequestError) -> None:
        self.failures[error.among(_CAUSES | {RequestError: "other"})] += 1

    def render(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)  # type: ignore[arg-type]

    def collect(self) -> Iterator[Any]:
        from prometheus_client import Metric

        families = {
            name: Metric(name, meaning, kind)
            for kind, meanings in _MEANINGS.items()
            for name, meaning in meanings.items()
        }
        for name, value, labels in (*self._request_series(), *self._replica_series()):
            family, labels = families[name], {"model_name": self._model_name, "engine": "0"} | labels
            if isinstance(value, Histogram):
                for bound, count in value.buckets():
                    family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
                family.add_sample(f"{name}_count", labels, count)
                family.add_sample(f"{name}_sum", labels, value.total)
            else:
                family.add_sample(f"{name}_total" if family.type == "counter" else name, labels, value)
        yield from families.values()

    def _request_series(self) -> Iterator[Series]:
        yield "vllm:prompt_tokens", self.prompt_tokens, {}
        yield "vllm:generation_tokens", self.generation_tokens, {}
        for reason, count in self.successes.items():
            yield "vllm:request_success", count, {"finished_reason": reason}
        for cause, count in self.failures.items():
            yield "moray:request_failures", count, {"cause": cause}
        for name, histogram in self.histograms.items():
            yield f"vllm:{name}", histogram, {}
        yield "moray:replicas_ready", len(self._pool.links), {}
        yield "moray:replica_losses", self._pool.lost_replicas, {}
        yield "moray:requests_moved", self._pool.moved_requests, {}
        yield "moray:requests_held", len(self._pool.held), {}
        yield "moray:build_info", 1, {"version": __version__}

    def _replica_series(self) -> Iterator[Series]:
        for link in self._pool.links:
            beat, engine = link.watchdog.heartbeat, {"engine": str(link.number)}
            pages = {"block_size": str(PAGE_TOKENS), "num_gpu_blocks": str(beat.total_pages)}
            yield "vllm:num_requests_running", beat.running, engine
            yield "vllm:num_requests_waiting", beat.waiting, engine
            yield (
                "vllm:kv_cache_usage_perc",
                (beat.total_pages - beat.free_pages) / (beat.total_pages or 1),
                engine,
            )
            yield "vllm:cache_config_info", 1, engine | pages
            yield "vllm:num_preemptions", beat.preemptions, engine
            yield "vllm:prefix_cache_queries", beat.prefix_cache_queries, engine
            yield "vllm:prefix_cache_hits", beat.prefix_cache_hits, engine
            yield "vllm:iteration_tokens_total", link.step_tokens, engine
            yield "moray:state_slots_used", beat.total_slots - beat.free_slots, engine
            yield "moray:state_slots", beat.total_slots, engine
            yield "moray:prefix_snapshots", beat.snapshots, engine | {"memory": "device"}
            yield "moray:prefix_snapshots", beat.host_snapshots, engine | {"memory": "host"}
            for operation, kernel in sorted(link.info.kernels.items()):
                yield "moray:kernel_info", 1, engine | {"operation": operation, "kernel": kernel}
