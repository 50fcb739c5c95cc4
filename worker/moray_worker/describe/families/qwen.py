"""Qwen3.5 and later, and Qwen3-Next: Gated DeltaNet or gated attention, then an MLP or experts."""

from collections.abc import Iterator
from dataclasses import replace

from moray_worker.describe.config import Config
from moray_worker.describe.families import conventions
from moray_worker.describe.spec import (
    EXPERT,
    AttentionSpec,
    BlockSpec,
    DeltaNetSpec,
    Linear,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    MtpSpec,
    Spellings,
)

_MOST_HEADS = 256


def describe(config: Config) -> ModelSpec:
    root = "model.language_model" if config.get("model_type") in ("qwen3_5", "qwen3_5_moe") else "model"
    spec = conventions.model(
        config, _blocks(config, root), embedding=f"{root}.embed_tokens", final_norm=f"{root}.norm"
    )
    # Tools that save only the text model may drop `language_model`, and some fine-tuning tools repeat it.
    any_root = r"^model\.(language_model\.)*(?=layers|embed_tokens|norm)", f"{root}."
    unread = "model.visual.", "model.language_model.visual.", "mtp."
    spellings = Spellings((any_root,), unread, may_stack_experts=True)
    return replace(spec, norm_offset=1, spellings=spellings)


def describe_mtp(config: Config, model: ModelSpec) -> MtpSpec:
    config.expect(mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
    layer = "mtp.layers.0"
    attention = replace(_attention(config, layer), skips_first=True)
    blocks = (
        BlockSpec(f"{layer}.input_layernorm.weight", MixerSpec((attention,))),
        BlockSpec(f"{layer}.post_attention_layernorm.weight", _feed_forward(config, f"{layer}.mlp")),
    )
    return MtpSpec(
        model=replace(model, blocks=blocks, final_norm="mtp.norm.weight"),
        embedding_norm="mtp.pre_fc_norm_embedding.weight",
        hidden_norm="mtp.pre_fc_norm_hidden.weight",
        projection=Linear.of("mtp.fc"),
    )


def _blocks(config: Config, root: str) -> Iterator[BlockSpec]:
    for index, attends in enumerate(_attending_layers(config)):
        layer = f"{root}.layers.{index}"
        mixer = _attention(config, layer) if attends else _delta_net(config, f"{layer}.linear_attn")
        yield BlockSpec(f"{layer}.input_layernorm.weight", MixerSpec((mixer,)))
        yield BlockSpec(f"{layer}.post_attention_layernorm.weight", _feed_forward(config, f"{layer}.mlp"))


def _attending_layers(config: Config) -> list[bool]:
    if config.get("layer_types"):
        kinds = conventions.layer_kinds(config, "layer_types", ("linear_attention", "full_attention"))
        return [kind == "full_attention" for kind in kinds]
    interval = config.count("full_attention_interval", 4)
    return [(index + 1) % interval == 0 for index in range(conventions.layer_count(config))]


def _attention(config: Config, layer: str) -> AttentionSpec:
    config.expect(attn_output_gate=True, attention_bias=False)
    config.count("num_attention_heads", maximum=_MOST_HEADS)
    module, rope = f"{layer}.self_attn", conventions.rope(config, fraction=0.25)
    norms = f"{module}.q_norm.weight", f"{module}.k_norm.weight"
    return replace(conventions.attention(config, module, rope=rope), norms=norms, gated=True)


def _delta_net(config: Config, module: str) -> DeltaNetSpec:
    config.expect(linear_conv_kernel_dim=4)
    config.choice("output_gate_type", ("swish", "silu"), "silu")
    heads = config.count("linear_num_value_heads", maximum=_MOST_HEADS)
    key_heads = config.count("linear_num_key_heads")
    if heads % key_heads:
        raise config.refusal("linear_num_key_heads", f"must divide the {heads} value heads")
    inputs = ("qkvz", "ba") if config.get("model_type") == "qwen3_next" else ("qkv", "z", "b", "a")
    return DeltaNetSpec(
        heads=heads,
        head_size=config.count("linear_value_head_dim"),
        key_heads=key_heads,
        key_size=config.count("linear_key_head_dim"),
        inputs=tuple(Linear.of(f"{module}.in_proj_{name}") for name in inputs),
        output=Linear.of(f"{module}.out_proj"),
        conv_weight=f"{module}.conv1d.weight",
        a_log=f"{module}.A_log",
        dt_bias=f"{module}.dt_bias",
        norm=f"{module}.norm.weight",
        heads_alternate=config.flag("linear_heads_alternate", False),  # From GGUF.
    )


def _feed_forward(config: Config, module: str) -> MlpSpec | MoeSpec:
    if config.get("model_type") in ("qwen3_5", "qwen3_5_text"):
        return conventions.gated_mlp(config, module)
    config.expect(decoder_sparse_step=1, mlp_only_layers=[], norm_topk_prob=True)
    router = conventions.router(config, f"{module}.gate", "num_experts")
    return MoeSpec(
        replace(router, shared_gate=f"{module}.shared_expert_gate.weight"),
        conventions.gated_mlp(config, f"{module}.experts.{EXPERT}", "moe_intermediate_size"),
        conventions.gated_mlp(config, f"{module}.shared_expert", "shared_expert_intermediate_size"),
    )
