"""Restate a GGUF header as the config.json and generation_config.json that the families read."""

from dataclasses import replace
from typing import Any

from moray_worker.contract.errors import StartupError
from moray_worker.describe.config import Config
from moray_worker.describe.families.conventions import MAX_LAYERS
from moray_worker.describe.gguf.files import Gguf
from moray_worker.describe.gguf.tokenizer import stop_token_ids, tokens_of

_QWENS = {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
_MODEL_TYPES = {"falcon-h1": "falcon_h1", "llama": "llama", **_QWENS}
_FALCON_MULTIPLIERS = ("embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out")
_SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# Keys that would change the output, with the only value that Moray implements.
_FIXED = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "attention.scale": 0,
    "attention.temperature_scale": 0,
    "rope.scale_linear": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


def text_model_of(gguf: Gguf) -> Gguf:
    """Without Qwen's drafting layers, and with its second norm under the name that the others use."""
    architecture, keys = _own_keys(gguf)
    if architecture not in _QWENS:
        return gguf
    drafting = tuple(f"blk.{index}." for index in range(_layer_count(keys), keys.count("block_count")))
    kept = ((name, tensor) for name, tensor in gguf.tensors.items() if not name.startswith(drafting))
    return replace(
        gguf, tensors={name.replace("post_attention_norm", "ffn_norm"): each for name, each in kept}
    )


def config_of(gguf: Gguf) -> Config:
    architecture, keys = _own_keys(gguf)
    keys.expect(**_FIXED)
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_size = keys.count("attention.key_length", hidden // heads)
    keys.expect(**{"attention.value_length": head_size})
    fields = {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": keys.count("vocab_size", len(tokens_of(gguf.fields)) or None),
        "hidden_size": hidden,
        "intermediate_size": keys.get("feed_forward_length"),
        "num_hidden_layers": _layer_count(keys),
        "max_position_embeddings": keys.count("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": keys.number("rope.freq_base", 10000),  # The format's own default.
        "rope_scaling": _rope_scaling(keys, gguf.rope_divisors),
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        "attention_bias": "blk.0.attn_q.bias" in gguf.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in gguf.tensors,
    }
    if architecture in _QWENS:
        return Config(fields | _qwen(keys, gguf, head_size), keys.origin)
    keys.expect(**{"expert_count": 0, "rope.dimension_count": head_size})
    return Config(fields | (_falcon_h1(keys, gguf) if architecture == "falcon-h1" else {}), keys.origin)


def generation_config_of(gguf: Gguf) -> Config:
    sampling = {name: gguf.fields.get(f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
    given = {name: value for name, value in sampling.items() if value is not None}
    return Config({**given, "eos_token_id": stop_token_ids(gguf.fields)}, gguf.fields.origin)


def _own_keys(gguf: Gguf) -> tuple[str, Config]:
    architecture = gguf.fields.choice("general.architecture", _MODEL_TYPES)
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): v for key, v in gguf.fields.fields.items() if key.startswith(prefix)}
    return architecture, Config(own, gguf.fields.origin)


def _layer_count(keys: Config) -> int:
    blocks, drafting = keys.count("block_count", maximum=MAX_LAYERS), "nextn_predict_layers"
    return blocks - (keys.count(drafting, maximum=blocks - 1) if keys.get(drafting) else 0)


def _recurrent_heads(keys: Config) -> tuple[int, int]:
    heads, width = keys.count("ssm.time_step_rank"), keys.count("ssm.inner_size")
    if width % heads:
        raise keys.refusal("ssm.time_step_rank", f"must divide ssm.inner_size, {width}")
    return heads, width // heads


def _qwen(keys: Config, gguf: Gguf, head_size: int) -> dict[str, Any]:
    heads, value_size = _recurrent_heads(keys)
    recurs = (f"blk.{index}.ssm_a" in gguf.tensors for index in range(_layer_count(keys)))
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
        "partial_rotary_factor": keys.count("rope.dimension_count") / head_size,
        "linear_num_value_heads": heads,
        "linear_value_head_dim": value_size,
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_heads_alternate": True,
        "num_experts": keys.get("expert_count"),
        "num_experts_per_tok": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length"),
    }


def _falcon_h1(keys: Config, gguf: Gguf) -> dict[str, Any]:
    if early := [key for key in gguf.fields.fields if key.endswith("_multiplier")]:
        raise StartupError(
            f"{keys.origin} has the key {early[0]!r:.80}, so TII's early fork of llama.cpp wrote it; "
            "convert the model again with llama.cpp itself"
        )
    heads, head_size = _recurrent_heads(keys)
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": head_size,
        "mamba_n_groups": keys.count("ssm.group_count"),
        "mamba_d_state": keys.count("ssm.state_size"),
        "mamba_d_conv": keys.count("ssm.conv_kernel"),
        "mamba_conv_bias": "blk.0.ssm_conv1d.bias" in gguf.tensors,
        "mamba_rms_norm": "blk.0.ssm_norm.weight" in gguf.tensors,
        "mamba_norm_before_gate": False,
        # The converter has folded every multiplier into the weights.
        **{f"{name}_multiplier": 1 for name in _FALCON_MULTIPLIERS},
        "mlp_multipliers": [1] * 2,
        "ssm_multipliers": [1] * 5,
    }


def _rope_scaling(keys: Config, divisors: list[float] | None) -> dict[str, Any] | None:
    kind = keys.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    factor = 1.0 if kind == "none" else keys.number("rope.scaling.factor", 1)
    if factor == 1:
        return {"rope_type": "divisors", "divisors": divisors} if divisors else None
    if divisors:
        raise keys.refusal("rope.scaling.factor", "must be 1 beside the tensor rope_freqs.weight")
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    keys.expect(**{"rope.scaling.yarn_ext_factor": 1, "rope.scaling.yarn_attn_factor": 1})
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": keys.count("rope.scaling.original_context_length"),
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow"),
    }
