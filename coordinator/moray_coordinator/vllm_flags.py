"""vLLM's flags and values that Moray accepts without having them. Each gets one log line saying why."""

import os
import re
from typing import Any

# Name: whether it takes a value, and why it has no effect.
IDLE_FLAGS = {
    "trust_remote_code": (False, "Moray has its own models, and never runs a checkpoint's code"),
    "async_scheduling": (False, "the next step is always planned during this one"),
    "enable_auto_tool_choice": (False, "tool calls are always read"),
    "enable_chunked_prefill": (False, "long prompts are always cut into chunks"),
    "enable_expert_parallel": (False, "each rank holds a slice of every expert"),
    "enable_prompt_tokens_details": (False, "usage always reports cached tokens"),
    "enable_tokenizer_info_endpoint": (False, "/tokenizer_info is always served"),
    "enable_request_id_headers": (False, "X-Request-Id is always sent back"),
    "disable_custom_all_reduce": (False, "ranks always use NCCL"),
    "disable_log_requests": (False, "requests are logged only with --log-level debug"),
    "enable_log_requests": (False, "requests are logged only with --log-level debug"),
    "disable_log_stats": (False, "figures go only to /metrics"),
    "disable_uvicorn_access_log": (False, "there is no access log"),
    "uvicorn_log_level": (True, "--log-level covers the whole server"),
    "api_server_count": (True, "one coordinator serves every client"),
    "block_size": (True, "a page always holds 16 tokens"),
    "compilation_config": (True, "there is no torch.compile step"),
    "distributed_executor_backend": (True, "Ray always places the ranks"),
    "max_cudagraph_capture_size": (True, "graphs cover every size up to --max-num-seqs"),
    "reasoning_parser_plugin": (True, "the parsers are built in, and no plug-in is run"),
    "stream_interval": (True, "tokens are grouped as the load requires"),
    "swap_space": (True, "a preempted request is recomputed"),
}

# Setting and vLLM's value: Moray's value, and why they differ.
_NEAREST_VALUES = {
    ("dtype", "float"): ("float32", ""),
    ("dtype", "half"): ("bfloat16", "the 16-bit kernels use bfloat16"),
    ("dtype", "float16"): ("bfloat16", "the 16-bit kernels use bfloat16"),
    ("kv_cache_dtype", "fp8_e5m2"): ("fp8_e4m3", "that is the one 8-bit type of the cache"),
    ("mamba_backend", "triton"): ("moray", "Moray's own kernels take the place of Triton's"),
    ("mamba_backend", "cpu"): ("moray", "--device chooses the CPU"),
}
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def from_vllm(given: dict[str, Any]) -> dict[str, Any]:
    """The same settings in Moray's terms. `notes` has what the log should say."""
    values, notes = dict(given), []
    for name, value in given.items():
        flag = "--" + name.replace("_", "-")
        if name in IDLE_FLAGS:
            del values[name]
            flag = flag.replace("--", "--no-") if value is False else flag
            notes.append(f"{flag} has no effect: {IDLE_FLAGS[name][1]}")
        elif isinstance(value, str) and (name, value) in _NEAREST_VALUES:
            values[name], why = _NEAREST_VALUES[name, value]
            notes += [f"{flag} {value} is served as {values[name]}: {why}"] if why else []
        elif name == "max_model_len" and value in ("auto", "-1", -1):
            values[name] = None
        elif name in ("max_model_len", "max_num_batched_tokens") and (
            short := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kmKM])", str(value))
        ):
            values[name] = round(float(short[1]) * _MULTIPLES[short[2]])
    if os.environ.get("VLLM_MOE_ROUTING_SIMULATION_STRATEGY") == "uniform_random" and "routing" not in values:
        values["routing"] = "uniform"
        notes.append("VLLM_MOE_ROUTING_SIMULATION_STRATEGY is set, so experts are picked at random")
    return values | {"notes": notes} if notes else values
