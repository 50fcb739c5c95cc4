"""Llama: attention, then a gated MLP, in every layer."""

from collections.abc import Iterator

from moray_worker.describe.config import Config
from moray_worker.describe.families import conventions
from moray_worker.describe.spec import BlockSpec, MixerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    return conventions.model(config, _blocks(config))


def _blocks(config: Config) -> Iterator[BlockSpec]:
    rope, bias = conventions.rope(config), config.flag("attention_bias", False)
    for index in range(conventions.layer_count(config)):
        layer = f"model.layers.{index}"
        attention = conventions.attention(config, f"{layer}.self_attn", rope=rope, bias=bias)
        mlp = conventions.gated_mlp(config, f"{layer}.mlp")
        yield BlockSpec(f"{layer}.input_layernorm.weight", MixerSpec((attention,)))
        yield BlockSpec(f"{layer}.post_attention_layernorm.weight", mlp)
