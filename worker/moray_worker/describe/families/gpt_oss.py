"""gpt-oss: attention with sinks, over a window in some layers, then a mixture of experts."""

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
)


def describe(config: Config) -> ModelSpec:
    return conventions.model(config, _blocks(config))


def _blocks(config: Config) -> Iterator[BlockSpec]:
    rope, bias = conventions.rope(config), config.flag("attention_bias", True)
    kinds = conventions.layer_kinds(config, "layer_types", ("sliding_attention", "full_attention"))
    for index, kind in enumerate(kinds):
        layer = f"model.layers.{index}"
        attention = replace(
            conventions.attention(config, f"{layer}.self_attn", rope=rope, bias=bias),
            window=config.count("sliding_window") if kind == "sliding_attention" else None,
            sinks=f"{layer}.self_attn.sinks",
        )
        yield BlockSpec(f"{layer}.input_layernorm.weight", MixerSpec((attention,)))
        yield BlockSpec(f"{layer}.post_attention_layernorm.weight", _moe(config, f"{layer}.mlp"))


def _moe(config: Config, module: str) -> MoeSpec:
    def stack(name: str) -> Linear:
        return Linear(f"{module}.experts.{name}", f"{module}.experts.{name}_bias", transposed=True)

    limit, alpha = config.number("swiglu_limit"), config.number("swiglu_alpha", 1.702)
    expert = MlpSpec(
        width=config.count("intermediate_size"),
        activation=ActivationSpec("clamped_swiglu", limit, alpha),
        up=stack("gate_up_proj"),
        down=stack("down_proj"),
    )
    return MoeSpec(conventions.router(config, f"{module}.router", "num_local_experts", bias=True), expert)
