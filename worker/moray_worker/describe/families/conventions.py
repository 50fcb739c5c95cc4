"""Config fields and tensor names that the families have in common."""

import math
from collections.abc import Iterable
from dataclasses import replace

from moray_worker.contract.errors import StartupError
from moray_worker.describe.config import Config
from moray_worker.describe.spec import (
    ActivationSpec,
    AttentionSpec,
    BlockSpec,
    DividedFrequencies,
    Linear,
    Llama3Scaling,
    MambaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    RopeSpec,
    RouterSpec,
    YarnScaling,
)

MAX_LAYERS = 1024
_MAX_EXPERTS = 4096
_MAX_EXPERTS_IN_ALL = 2**16
_MAX_TOKENS = 2**21


def model(
    config: Config,
    blocks: Iterable[BlockSpec],
    *,
    embedding: str = "model.embed_tokens",
    final_norm: str = "model.norm",
    epsilon_field: str = "rms_norm_eps",
    embedding_multiplier: float = 1.0,
    logit_multiplier: float = 1.0,
) -> ModelSpec:
    blocks = tuple(blocks)
    if (
        sum(block.body.router.experts for block in blocks if isinstance(block.body, MoeSpec))
        > _MAX_EXPERTS_IN_ALL
    ):
        raise StartupError(f"{config.origin}: the layers have more than {_MAX_EXPERTS_IN_ALL} experts in all")
    return ModelSpec(
        vocab_size=config.count("vocab_size", maximum=_MAX_TOKENS),
        hidden_size=config.count("hidden_size"),
        norm_epsilon=config.number(epsilon_field),
        embedding=Linear.of(embedding, multiplier=embedding_multiplier),
        blocks=blocks,
        final_norm=f"{final_norm}.weight",
        head=Linear.of("lm_head", multiplier=logit_multiplier),
        tied=config.flag("tie_word_embeddings", False),
    )


def layer_count(config: Config) -> int:
    return config.count("num_hidden_layers", maximum=MAX_LAYERS)


def layer_kinds(config: Config, field: str, known: Iterable[str]) -> list[str]:
    kinds = config.choices(field, tuple(known))
    if config.count("num_hidden_layers", len(kinds), maximum=MAX_LAYERS) != len(kinds):
        raise config.refusal("num_hidden_layers", f"must be {len(kinds)}, the length of {field}")
    return kinds


def router(config: Config, module: str, count_field: str, *, bias: bool = False) -> RouterSpec:
    experts = config.count(count_field, maximum=_MAX_EXPERTS)
    top_k = config.count("num_experts_per_tok", maximum=experts)
    return RouterSpec(experts=experts, top_k=top_k, linear=Linear.of(module, bias=bias))


def attention(
    config: Config,
    module: str,
    *,
    rope: RopeSpec | None,
    bias: bool = False,
    input_multiplier: float = 1.0,
    key_multiplier: float = 1.0,
    output_multiplier: float = 1.0,
) -> AttentionSpec:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f"must divide the {heads} attention heads")
    older_spelling = config.count("attention_head_dim", config.count("hidden_size") // heads or 1)
    head_size = config.count("head_dim", older_spelling)
    if rope and head_size * rope.fraction % 2:
        raise config.refusal("head_dim", "must leave RoPE an even number of values")
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        query=Linear.of(f"{module}.q_proj", bias=bias, multiplier=input_multiplier),
        key=Linear.of(f"{module}.k_proj", bias=bias, multiplier=input_multiplier * key_multiplier),
        value=Linear.of(f"{module}.v_proj", bias=bias, multiplier=input_multiplier),
        output=Linear.of(f"{module}.o_proj", bias=bias, multiplier=output_multiplier),
        rope=rope,
    )


def mamba(
    config: Config,
    module: str,
    *,
    heads_field: str = "mamba_n_heads",
    head_size_field: str = "mamba_d_head",
    groups_field: str = "mamba_n_groups",
    state_size_field: str = "mamba_d_state",
    conv_bias_field: str = "mamba_conv_bias",
    norm: bool = True,
    input_multiplier: float = 1.0,
    output_multiplier: float = 1.0,
) -> MambaSpec:
    config.expect(mamba_d_conv=4, conv_kernel=4, mamba_proj_bias=False)
    if config.get("time_step_limit") != [0, 1e308]:  # For parsers that refuse Infinity.
        config.expect(time_step_limit=[0, math.inf])
    heads, groups = config.count(heads_field), config.count(groups_field)
    if heads % groups:
        raise config.refusal(groups_field, f"must divide the {heads} Mamba heads")
    return MambaSpec(
        heads=heads,
        head_size=config.count(head_size_field),
        groups=groups,
        state_size=config.count(state_size_field),
        input=Linear.of(f"{module}.in_proj", multiplier=input_multiplier),
        output=Linear.of(f"{module}.out_proj", multiplier=output_multiplier),
        conv_weight=f"{module}.conv1d.weight",
        conv_bias=f"{module}.conv1d.bias" if config.flag(conv_bias_field, True) else None,
        a_log=f"{module}.A_log",
        skip=f"{module}.D",
        dt_bias=f"{module}.dt_bias",
        norm=f"{module}.norm.weight" if norm else None,
    )


def gated_mlp(
    config: Config,
    module: str,
    width_field: str = "intermediate_size",
    *,
    gate_multiplier: float = 1.0,
    output_multiplier: float = 1.0,
) -> MlpSpec:
    config.expect(hidden_act="silu")
    bias = config.flag("mlp_bias", False)
    return MlpSpec(
        width=config.count(width_field),
        activation=ActivationSpec("silu_gated"),
        gate=Linear.of(f"{module}.gate_proj", bias=bias, multiplier=gate_multiplier),
        up=Linear.of(f"{module}.up_proj", bias=bias),
        down=Linear.of(f"{module}.down_proj", bias=bias, multiplier=output_multiplier),
    )


def rope(config: Config, *, fraction: float | None = None) -> RopeSpec:
    """Read `rope_theta` with `rope_scaling`, or their newer spelling, `rope_parameters`.

    `fraction` is the default `partial_rotary_factor` of a family that has one.
    """
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    outer = {**config.fields, **config.section("rope_parameters").fields}
    shared = {name: outer.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    section = replace(section, fields=shared | dict(section.fields))
    if section.number("rope_theta") <= 1:
        raise section.refusal("rope_theta", "must be above 1")
    config.expect(rope_interleaved=False)
    section.expect(mscale=None, mscale_all_dim=None)
    if fraction is None:
        section.expect(partial_rotary_factor=1)
    fraction = section.number("partial_rotary_factor", fraction or 1)
    if fraction > 1:
        raise section.refusal("partial_rotary_factor", "must be at most 1")
    kind_field = "type" if section.get("rope_type") is None and section.get("type") else "rope_type"
    unscaled = "default" if section.get("factor") is None else None
    kind = section.choice(kind_field, ("default", "linear", "divisors", "yarn", "llama3"), unscaled)
    scaling: YarnScaling | Llama3Scaling | DividedFrequencies | None = None
    if kind == "linear":
        scaling = DividedFrequencies((section.number("factor"),))
    elif kind == "divisors":  # From GGUF.
        pairs = int(config.count("head_dim") * fraction) // 2
        scaling = DividedFrequencies(tuple(section.numbers("divisors", pairs)))
    elif kind != "default":
        scaling = _yarn(section) if kind == "yarn" else _llama3(section)
    return RopeSpec(section.number("rope_theta"), scaling, fraction)


def _yarn(section: Config) -> YarnScaling:
    factor = section.number("factor")
    return YarnScaling(
        factor=factor,
        original_positions=section.count("original_max_position_embeddings"),
        beta_fast=section.number("beta_fast", 32),
        beta_slow=section.number("beta_slow", 1),
        truncate=section.flag("truncate", True),
        magnitude=section.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1))),
    )


def _llama3(section: Config) -> Llama3Scaling:
    low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
    if high < low:
        raise section.refusal("high_freq_factor", "must be at least low_freq_factor")
    return Llama3Scaling(
        section.number("factor"), section.count("original_max_position_embeddings"), low, high
    )
