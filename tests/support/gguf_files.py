"""Convert Llama and Falcon-H1 checkpoints to GGUF and back with the `gguf` package, not the product."""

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
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "falcon_h1": gguf.MODEL_ARCH.FALCON_H1}
# The package cannot encode these, so they get random bytes, with float16 fields of these relative sizes.
_K_FIELDS = {Type.Q4_K: {0: 1, 2: 7.5}, Type.Q5_K: {0: 1, 2: 15.5}, Type.Q6_K: {208: 1}}


def write_source(folder, name, **overrides):
    """A tiny checkpoint whose sizes suit every GGUF type."""
    mamba = {"mamba_n_heads": 8} if name == "falcon-h1" else {}
    return write_checkpoint(folder, name, **_BLOCK_SIZES | mamba | overrides)


def q4_k_m(name):
    """Like llama.cpp's mix of that name, which puts different types into one fused product."""
    return (
        "Q6_K" if name.endswith(("attn_v.weight", "0.ffn_down.weight")) or name == "output.weight" else "Q4_K"
    )


def write_gguf(folder, path, types="F32", *, tensors_per_part=0, change=lambda writer, tensors: None):
    """Returns the first part. `types` is every matrix's type, or a function of its name."""
    config = json.loads((Path(folder) / "config.json").read_text())
    architecture = gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config["model_type"]]]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    _add_sizes(writer, config)
    _add_tokenizer(writer, Path(folder), config)
    tensors = {
        _gguf_name(name, config): _converted(name, tensor.float(), config).numpy()
        for name, tensor in read_tensors(folder).items()
    }
    change(writer, tensors)
    for name, values in tensors.items():
        is_matrix = values.ndim == 2 and not any(
            part in name for part in ("norm", "conv1d", "ssm_a", "ssm_d")
        )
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
    config = json.loads((source / "config.json").read_text())
    stored = {
        each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors
    }
    tensors = {}
    for name, original in read_tensors(source).items():
        tensor = torch.tensor(stored[_gguf_name(name, config)]).reshape(original.shape)
        if name.endswith("A_log"):
            tensor = (-tensor).log()
        elif (order := _rope_order(name, tensor, config)) is not None:
            tensor = tensor[order.argsort()]
        tensors[name] = tensor
    write_tensors(destination, tensors)
    for field, value in config.items():
        if "multiplier" in field:
            config[field] = [1.0] * len(value) if isinstance(value, list) else 1.0
    (destination / "config.json").write_text(json.dumps(config))
    shutil.copy(source / "tokenizer.json", destination)
    return destination


def _gguf_name(name, config):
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
    writer.add_rope_freq_base(config["rope_theta"])
    if config["model_type"] == "falcon_h1":
        writer.add_ssm_conv_kernel(config["mamba_d_conv"])
        writer.add_ssm_inner_size(config["mamba_d_ssm"])
        writer.add_ssm_state_size(config["mamba_d_state"])
        writer.add_ssm_group_count(config["mamba_n_groups"])
        writer.add_ssm_time_step_rank(config["mamba_n_heads"])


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
    writer.add_tokenizer_pre("smollm" if config["model_type"] == "llama" else "falcon-h1")
    writer.add_token_list([token for token, _ in padded])
    writer.add_token_types([int(kind) for _, kind in padded])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in definition["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(settings["chat_template"])
