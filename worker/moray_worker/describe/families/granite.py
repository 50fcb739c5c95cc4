"""Granite 4.0-H: Mamba-2 or attention, then an MLP, beside which the larger models have experts."""

from collections.abc import Iterator
from dataclasses import replace

from moray_worker.describe.config import Config
from moray_worker.describe.families import conventions
from moray_worker.describe.spec import (
    ActivationSpec,
    BlockSpec,
    Linear,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    Spellings,
)

# The published names of the kinds of layer, and those that transformers writes.
_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")
_RENAMES = (
    (r"experts\.gate_up_proj$", "input_linear.weight"),
    (r"experts\.down_proj$", "output_linear.weight"),
    (r"router\.weight$", "router.layer.weight"),
)


def describe(config: Config) -> ModelSpec:
    config.expect(hidden_act="silu", normalization_function="rmsnorm")
    spec = conventions.model(
        config,
        _blocks(config),
        embedding_multiplier=config.number("embedding_multiplier"),
        logit_multiplier=1 / config.number("logits_scaling"),
    )
    return replace(spec, spellings=Spellings(_RENAMES))


def _blocks(config: Config) -> Iterator[BlockSpec]:
    for index, kind in enumerate(conventions.layer_kinds(config, "layer_types", _MAMBA + _ATTENTION)):
        layer = f"model.layers.{index}"
        yield BlockSpec(f"{layer}.input_layernorm.weight", _mixer(config, layer, kind))
        yield BlockSpec(f"{layer}.post_attention_layernorm.weight", _feed_forward(config, layer))


def _mixer(config: Config, layer: str, kind: str) -> MixerSpec:
    residual = config.number("residual_multiplier")
    if kind in _MAMBA:
        return MixerSpec((conventions.mamba(config, f"{layer}.mamba", output_multiplier=residual),))
    has_rope = config.choice("position_embedding_type", ("nope", "rope"), "nope") == "rope"
    attention = conventions.attention(
        config,
        f"{layer}.self_attn",
        rope=conventions.rope(config) if has_rope else None,
        bias=config.flag("attention_bias", False),
        output_multiplier=residual,
    )
    return MixerSpec((replace(attention, scale=config.number("attention_multiplier")),))


def _feed_forward(config: Config, layer: str) -> MlpSpec | MoeSpec:
    shared = _mlp(config, f"{layer}.shared_mlp", "shared_intermediate_size")
    if config.get("num_local_experts") == 0:
        return shared
    router = conventions.router(config, f"{layer}.block_sparse_moe.router.layer", "num_local_experts")
    return MoeSpec(router, _mlp(config, f"{layer}.block_sparse_moe", "intermediate_size"), shared)


def _mlp(config: Config, module: str, width_field: str) -> MlpSpec:
    return MlpSpec(
        width=config.count(width_field),
        activation=ActivationSpec("silu_gated"),
        up=Linear.of(f"{module}.input_linear"),
        gate_rows="first_half",
        down=Linear.of(f"{module}.output_linear", multiplier=config.number("residual_multiplier")),
    )
