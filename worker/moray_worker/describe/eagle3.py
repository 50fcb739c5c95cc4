"""An EAGLE-3 drafter's config, in the layout of `speculators` or in NVIDIA's."""

from dataclasses import replace

from moray_worker.describe.config import Config
from moray_worker.describe.families import conventions
from moray_worker.describe.spec import BlockSpec, Eagle3Spec, Linear, MixerSpec, ModelSpec, Spellings

PREFIX = "eagle3."  # Keeps its tensors' names apart from the model's.
_LAYER = f"{PREFIX}layers.0"
_RENAMES = (r"^(model\.)?", PREFIX), (r"\.midlayer\.", ".layers.0.")
_FOR_TRAINING = ("t2d", "verifier_")


def describe_eagle3(config: Config, target: ModelSpec, target_layers: int) -> Eagle3Spec:
    config.expect(speculators_model_type="eagle3", quantization_config=None)
    layer = config.section("transformer_layer_config") if config.get("speculators_model_type") else config
    options = replace(config, fields={**config.section("eagle_config").fields, **_present(config)})
    options.expect(use_input_layernorm_in_first_layer=True, use_last_layernorm=True, use_mtp_layernorm=False)
    options.expect(parallel_draft_step=1, target_hidden_size=target.hidden_size)
    layer.expect(num_hidden_layers=1, layer_types=["full_attention"])
    for name, size in (("hidden_size", target.hidden_size), ("vocab_size", target.vocab_size)):
        if layer.count(name) != size:
            raise layer.refusal(name, f"must be the model's, {size}")
    taps = _tapped_layers(options, target_layers) if options.flag("use_aux_hidden_state", True) else []
    model = conventions.model(
        layer, _blocks(layer), embedding=f"{PREFIX}embed_tokens", final_norm=f"{PREFIX}norm"
    )
    spellings = Spellings(_RENAMES, _FOR_TRAINING if taps else (*_FOR_TRAINING, "fc."))
    feature_norms: tuple[str, ...] = ()
    if taps and options.flag("norm_before_fc", False):
        options.expect(fc_norm=False)
        feature_norms = (f"{PREFIX}input_norm.weight",)
    elif options.flag("fc_norm", False):
        feature_norms = tuple(f"{PREFIX}fc_norm.{index}.weight" for index in range(len(taps)))
    return Eagle3Spec(
        model=replace(model, head=Linear.of(f"{PREFIX}lm_head"), spellings=spellings),
        taps=tuple(index * len(target.blocks) // target_layers for index in taps),
        feature_norms=feature_norms,
        projection=Linear.of(f"{PREFIX}fc"),
        hidden_norm=f"{_LAYER}.hidden_norm.weight",
        normed_residual=options.flag("norm_before_residual", False),
        normed_feedback=options.flag("norm_output", False),
        draft_vocab_size=options.count("draft_vocab_size", target.vocab_size, maximum=target.vocab_size),
        token_offsets=f"{PREFIX}d2t",
    )


def _present(config: Config) -> dict[str, object]:
    return {name: value for name, value in config.fields.items() if value is not None}


def _tapped_layers(config: Config, layers: int) -> list[int]:
    """Each is the residual that enters that layer, as vLLM reads them."""
    field = "eagle_aux_hidden_state_layer_ids"
    taps = config.get(field) or [2, layers // 2, layers - 3]
    if not isinstance(taps, list) or not all(type(each) is int and 0 <= each <= layers for each in taps):
        raise config.refusal(field, f"must list layers from 0 to {layers}")
    return taps


def _blocks(config: Config) -> list[BlockSpec]:
    module, bias = f"{_LAYER}.self_attn", config.flag("attention_bias", False)
    attention = conventions.attention(config, module, rope=conventions.rope(config), bias=bias)
    if config.choice("model_type", ("llama", "qwen3")) == "qwen3":
        attention = replace(attention, norms=(f"{module}.q_norm.weight", f"{module}.k_norm.weight"))
    return [
        BlockSpec(f"{_LAYER}.input_layernorm.weight", MixerSpec((replace(attention, skips_first=True),))),
        BlockSpec(
            f"{_LAYER}.post_attention_layernorm.weight", conventions.gated_mlp(config, f"{_LAYER}.mlp")
        ),
    ]
