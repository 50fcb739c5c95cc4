"""Nemotron-H: each layer is one of Mamba-2, attention without RoPE, an MLP or a mixture of experts."""

from collections.abc import Callable
from dataclasses import replace

from moray_worker.describe.config import Config
from moray_worker.describe.families import conventions
from moray_worker.describe.spec import (
    EXPERT,
    ActivationSpec,
    BlockSpec,
    LatentSpec,
    Linear,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    MtpSpec,
    Spellings,
)


def describe(config: Config) -> ModelSpec:
    config.expect(mamba_hidden_act="silu", mlp_hidden_act="relu2")
    field = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    blocks = []
    for index, kind in enumerate(conventions.layer_kinds(config, field, _BODIES)):
        layer = f"backbone.layers.{index}"
        blocks.append(BlockSpec(f"{layer}.norm.weight", _BODIES[kind](config, f"{layer}.mixer")))
    spec = conventions.model(
        config,
        blocks,
        embedding="backbone.embeddings",
        final_norm="backbone.norm_f",
        epsilon_field="layer_norm_epsilon",
    )
    renames = (r"^model\.", "backbone."), (r"\.embedding\.", ".embeddings.")
    spellings = Spellings(renames, unread=("mtp.",), may_stack_experts=True)
    return replace(spec, spellings=spellings)


def describe_mtp(config: Config, model: ModelSpec) -> MtpSpec:
    config.expect(num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E")
    field = "mtp_layers_block_type"
    if config.get(field) and [_BODIES[kind] for kind in config.choices(field, _BODIES)] != [_attention, _moe]:
        raise config.refusal(field, "is supported only as attention and then moe")
    first, second = "mtp.layers.0", "mtp.layers.1"
    attention = replace(conventions.attention(config, f"{first}.mixer", rope=None), skips_first=True)
    blocks = (
        BlockSpec(f"{first}.norm.weight", MixerSpec((attention,))),
        BlockSpec(f"{second}.norm.weight", _moe(config, f"{second}.mixer")),
    )
    return MtpSpec(
        model=replace(model, blocks=blocks, final_norm=f"{second}.final_layernorm.weight"),
        embedding_norm=f"{first}.enorm.weight",
        hidden_norm=f"{first}.hnorm.weight",
        projection=Linear.of(f"{first}.eh_proj"),
    )


def _mamba(config: Config, module: str) -> MixerSpec:
    config.expect(use_bias=False)
    mamba = conventions.mamba(
        config,
        module,
        heads_field="mamba_num_heads",
        head_size_field="mamba_head_dim",
        groups_field="n_groups",
        state_size_field="ssm_state_size",
        conv_bias_field="use_conv_bias",
    )
    return MixerSpec((mamba,))


def _attention(config: Config, module: str) -> MixerSpec:
    config.expect(attention_bias=False, sliding_window=None)
    return MixerSpec((conventions.attention(config, module, rope=None),))


def _mlp(config: Config, module: str, width_field: str = "intermediate_size") -> MlpSpec:
    bias = config.flag("mlp_bias", False) and EXPERT not in module
    return MlpSpec(
        width=config.count(width_field),
        activation=ActivationSpec("relu_squared"),
        up=Linear.of(f"{module}.up_proj", bias=bias),
        down=Linear.of(f"{module}.down_proj", bias=bias),
    )


def _moe(config: Config, module: str) -> MoeSpec:
    config.expect(n_group=1, topk_group=1, n_shared_experts=1)
    router = replace(
        conventions.router(config, f"{module}.gate", "n_routed_experts"),
        float32=True,
        scoring="sigmoid",
        selection_bias=f"{module}.gate.e_score_correction_bias",
        normalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor"),
    )
    expert = _mlp(config, f"{module}.experts.{EXPERT}", "moe_intermediate_size")
    shared = _mlp(config, f"{module}.shared_experts", "moe_shared_expert_intermediate_size")
    if config.get("moe_latent_size") is None:
        return MoeSpec(router, expert, shared)
    config.expect(mlp_bias=False)
    into, back = (Linear.of(f"{module}.{name}_latent_proj") for name in ("fc1", "fc2"))
    return MoeSpec(router, expert, shared, LatentSpec(config.count("moe_latent_size"), into, back))


# The published pattern's letters, and the names that transformers has written for them.
_BODIES: dict[str, Callable[[Config, str], MixerSpec | MlpSpec | MoeSpec]] = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), _mamba),
    **dict.fromkeys(("*", "attention", "full_attention"), _attention),
    **dict.fromkeys(("-", "mlp"), _mlp),
    **dict.fromkeys(("E", "moe"), _moe),
}
