"""Convert Llama, Falcon-H1 and Qwen checkpoints to GGUF and back with the `gguf` package."""

import json
import shutil
import zlib
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tests.support.checkpoints import write_checkpoint, write_tensors
from tests.support.fp4 import read_tensors

# Every row is whole blocks of 256, and two ranks cut some of those blocks in half.
_BLOCK_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "falcon_h1": gguf.MODEL_ARCH.FALCON_H1,
    "qwen3_5": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe": gguf.MODEL_ARCH.QWEN35MOE,
}
_SPLITTINGS = {"llama": "smollm", "falcon_h1": "falcon-h1"}
_NEVER_QUANTIZED = ("norm", "conv1d", "ssm_a.", "ssm_d.", "gate_inp")
# The package cannot encode these, so they get random bytes, with float16 fields of these relative sizes.
_K_FIELDS = {Type.Q4_K: {0: 1, 2: 7.5}, Type.Q5_K: {0: 1, 2: 15.5}, Type.Q6_K: {208: 1}}


def write_source(folder, name, **overrides):
    """A tiny checkpoint whose sizes suit every GGUF type."""
    experts = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    own = {"falcon-h1": {"mamba_n_heads": 8}, "qwen-moe": experts}.get(name, {})
    return write_checkpoint(folder, name, **_BLOCK_SIZES | own | overrides)


def q4_k_m(name):
    """Like llama.cpp's mix of that name, which puts different types into one fused product."""
    return (
        "Q6_K" if name.endswith(("attn_v.weight", "0.ffn_down.weight")) or name == "output.weight" else "Q4_K"
    )


def write_gguf(folder, path, types="F32", *, tensors_per_part=0, change=lambda writer, tensors: None):
    """Returns the first part. `types` is every matrix's type, or a function of its name."""
    config = _text_config(Path(folder))
    architecture = gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config["model_type"]]]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    _add_sizes(writer, config)
    _add_tokenizer(writer, Path(folder), config)
    tensors = {}
    for name, tensor in _text_tensors(folder).items():
        names, converted = _gguf_names(name, config), _converted(name, tensor.float(), config).numpy()
        tensors |= zip(names, np.split(converted, len(names), axis=len(names) - 1), strict=True)
    change(writer, tensors)
    for name, values in tensors.items():
        is_matrix = values.ndim >= 2 and not any(part in f"{name}." for part in _NEVER_QUANTIZED)
        kind = Type[(types(name) if callable(types) else types) if is_matrix else "F32"]
        writer.add_tensor(name, _encoded(name, np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def dequantized_copy(path, source, destination):
    """The GGUF file's weights as a float32 checkpoint, shaped like the `source` that it was made from."""
    destination.mkdir()
    config = _text_config(source)
    stored = {
        each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors
    }
    tensors = {}
    for name, original in _text_tensors(source).items():
        parts = [torch.tensor(stored[each]) for each in _gguf_names(name, config)]
        tensor = torch.cat(parts, dim=len(parts) - 1).reshape(original.shape)
        if _is_qwen(config):
            tensor = _alternated(name, tensor, config, undo=True) - _is_offset_norm(name)
        if name.endswith("A_log"):
            tensor = (-tensor).log()
        elif (order := _rope_order(name, tensor, config)) is not None:
            tensor = tensor[order.argsort()]
        tensors[name] = tensor
    write_tensors(destination, tensors)
    config = json.loads((source / "config.json").read_text())
    for field, value in config.items():
        if "multiplier" in field:
            config[field] = [1.0] * len(value) if isinstance(value, list) else 1.0
    (destination / "config.json").write_text(json.dumps(config))
    shutil.copy(source / "tokenizer.json", destination)
    return destination


def _text_config(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config", {}) | config


def _text_tensors(folder):
    return {
        name: each
        for name, each in read_tensors(folder).items()
        if not name.startswith(("mtp.", "model.visual."))
    }


def _is_qwen(config):
    return config["model_type"].startswith("qwen")


def _is_offset_norm(name):
    return float(name.endswith("norm.weight") and "linear_attn" not in name)


def _alternated(name, tensor, config, undo=False):
    """The converter lists the first value head of every key head, then the second of each, and so on."""
    if "linear_attn" not in name or ".norm." in name:
        return tensor
    heads, axis = config["linear_num_value_heads"], int("out_proj" in name)
    size = 1 if tensor.shape[axis] == heads else config["linear_value_head_dim"]
    before = tensor.shape[axis] - heads * size
    order = (
        torch.arange(heads * size).view(config["linear_num_key_heads"], -1, size).transpose(0, 1).flatten()
    )
    order = torch.cat((torch.arange(before), before + order))
    return tensor.index_select(axis, order.argsort() if undo else order)


def _gguf_names(name, config):
    """Stacked gates and ups become two tensors."""
    if name.endswith("gate_up_proj"):
        return [_gguf_name(name.replace("gate_up", part), config) for part in ("gate", "up")]
    return [_gguf_name(name, config)]


def _gguf_name(name, config):
    name = name.replace("language_model.", "") + ".weight" * name.endswith("_proj")
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    return names.get_name(name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias"))


def _head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _rope_order(name, tensor, config):
    """Which published row each row of a Llama GGUF's q or k is."""
    if config["model_type"] != "llama" or not (".q_proj." in name or ".k_proj." in name):
        return None
    size, rows = _head_size(config), torch.arange(len(tensor))
    return rows // size * size + rows % size // 2 + rows % 2 * (size // 2)


def _converted(name, tensor, config):
    if (order := _rope_order(name, tensor, config)) is not None:
        return tensor[order]
    if config["model_type"] == "llama":
        return tensor
    if _is_qwen(config):
        tensor = _alternated(name, tensor, config).squeeze() + _is_offset_norm(name)
        return -tensor.exp() if name.endswith("A_log") else tensor
    if name.endswith(("A_log", ".D")):
        return (-tensor.exp() if name.endswith("A_log") else tensor)[:, None]
    if name.endswith("mamba.norm.weight"):
        return tensor.view(config["mamba_n_groups"], -1)
    if name.endswith("conv1d.weight"):
        return tensor[:, 0]
    return tensor * _falcon_multipliers(config).get(name.split(".")[-2], 1)


def _falcon_multipliers(config):
    width, state = config["mamba_d_ssm"], config["mamba_n_groups"] * config["mamba_d_state"]
    segments = torch.tensor([width, width, state, state, config["mamba_n_heads"]])
    by_row = torch.tensor(config["ssm_multipliers"]).repeat_interleave(segments)[:, None]
    attention_in = config["attention_in_multiplier"]
    return {
        "embed_tokens": config["embedding_multiplier"],
        "lm_head": config["lm_head_multiplier"],
        "q_proj": attention_in,
        "k_proj": attention_in * config["key_multiplier"],
        "v_proj": attention_in,
        "o_proj": config["attention_out_multiplier"],
        "in_proj": by_row * config["ssm_in_multiplier"],
        "out_proj": config["ssm_out_multiplier"],
        "gate_proj": config["mlp_multipliers"][0],
        "down_proj": config["mlp_multipliers"][1],
    }


def _encoded(name, values, kind):
    if kind not in _K_FIELDS:
        return gguf.quantize(values, kind)
    if values.ndim == 3:
        return np.stack([_encoded(f"{name}{index}", each, kind) for index, each in enumerate(values)])
    random = np.random.default_rng(zlib.crc32(name.encode()))
    size, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (len(values), values.shape[1] // size, nbytes), dtype=np.uint8)
    sizes = random.uniform(0.5, 1.5, blocks.shape[:2])
    for _ in range(2):  # The first round finds how large the weights come out.
        for start, factor in _K_FIELDS[kind].items():
            blocks.view(np.float16)[..., start // 2] = sizes * factor
        sizes *= values.std() / gguf.dequantize(blocks.reshape(len(values), -1), kind).std()
    return blocks.reshape(len(values), -1)


def _add_sizes(writer, config):
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    if _is_qwen(config):
        _add_qwen_sizes(writer, config)
    if config["model_type"] == "falcon_h1":
        writer.add_ssm_conv_kernel(config["mamba_d_conv"])
        writer.add_ssm_inner_size(config["mamba_d_ssm"])
        writer.add_ssm_state_size(config["mamba_d_state"])
        writer.add_ssm_group_count(config["mamba_n_groups"])
        writer.add_ssm_time_step_rank(config["mamba_n_heads"])


def _add_qwen_sizes(writer, config):
    writer.add_rope_dimension_count(config["head_dim"] // 4)
    writer.add_rope_dimension_sections([*config["rope_parameters"]["mrope_section"], 0])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])


def _add_tokenizer(writer, folder, config):
    definition = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    vocabulary = definition["model"]["vocab"]
    entries = {index: (token, gguf.TokenType.NORMAL) for token, index in vocabulary.items()}
    for added in definition["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    padded = [entries.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_SPLITTINGS.get(config["model_type"], "qwen35"))
    writer.add_token_list([token for token, _ in padded])
    writer.add_token_types([int(kind) for _, kind in padded])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in definition["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(settings["chat_template"])
