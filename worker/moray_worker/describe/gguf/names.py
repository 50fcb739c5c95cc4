"""What GGUF files call the tensors that the families know by their safetensors names."""

import re

_TOP_LEVEL = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.final_layernorm": "output_norm",
    "lm_head": "output",
}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_ff_layernorm.weight": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"feed_forward.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mamba.in_proj": "ssm_in",
    "mamba.out_proj": "ssm_out",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.norm": "ssm_norm",
    "mamba.A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "mamba.dt_bias": "ssm_dt.bias",
}


def gguf_name(name: str) -> str:
    """A name that GGUF has no word for comes back unchanged, and so is in no file."""
    prefix, rest, table = "", name, _TOP_LEVEL
    if match := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name):
        prefix, rest, table = f"blk.{match[1]}.", match[2], _IN_A_LAYER
    if rest in table:
        return prefix + table[rest]
    module, _, suffix = rest.rpartition(".")
    return f"{prefix}{table[module]}.{suffix}" if module in table else name
