"""Falcon-H1: attention and Mamba-2 side by side, then a gated MLP, with muP multipliers throughout."""

from collections.abc import Iterator
from dataclasses import replace

from moray_worker.describe.config import Config
from moray_worker.describe.families import conventions
from moray_worker.describe.spec import BlockSpec, MixerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    config.expect(attention_bias=False, projectors_bias=False, mamba_use_mlp=True, attn_layer_indices=None)
    return conventions.model(
        config,
        _blocks(config),
        final_norm="model.final_layernorm",
        embedding_multiplier=config.number("embedding_multiplier"),
        logit_multiplier=config.number("lm_head_multiplier"),
    )


def _blocks(config: Config) -> Iterator[BlockSpec]:
    gate, output = config.numbers("mlp_multipliers", 2)
    for index in range(conventions.layer_count(config)):
        layer = f"model.layers.{index}"
        mlp = conventions.gated_mlp(
            config, f"{layer}.feed_forward", gate_multiplier=gate, output_multiplier=output
        )
        yield BlockSpec(f"{layer}.input_layernorm.weight", _mixer(config, layer))
        yield BlockSpec(f"{layer}.pre_ff_layernorm.weight", mlp)


def _mixer(config: Config, layer: str) -> MixerSpec:
    attention = conventions.attention(
        config,
        f"{layer}.self_attn",
        rope=conventions.rope(config),
        input_multiplier=config.number("attention_in_multiplier"),
        key_multiplier=config.number("key_multiplier"),
        output_multiplier=config.number("attention_out_multiplier"),
    )
    norm = config.flag("mamba_rms_norm")
    if norm and config.flag("mamba_norm_before_gate"):
        raise config.refusal("mamba_norm_before_gate", "is supported only as false")
    mamba = conventions.mamba(
        config,
        f"{layer}.mamba",
        norm=norm,
        input_multiplier=config.number("ssm_in_multiplier"),
        output_multiplier=config.number("ssm_out_multiplier"),
    )
    segments = tuple(config.numbers("ssm_multipliers", 5))
    return MixerSpec((attention, replace(mamba, segment_multipliers=segments)))
