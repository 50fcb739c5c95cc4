"""The supported families, by their configs' `model_type`. Loads no torch."""

from collections.abc import Callable

from moray_worker.contract.errors import StartupError
from moray_worker.describe.config import Config
from moray_worker.describe.families import falcon_h1, gpt_oss, granite, llama, nemotron_h, qwen
from moray_worker.describe.spec import ModelSpec, MtpSpec

_FAMILIES: dict[str, tuple[str, Callable[[Config], ModelSpec]]] = {
    "falcon_h1": ("FalconH1ForCausalLM", falcon_h1.describe),
    "gpt_oss": ("GptOssForCausalLM", gpt_oss.describe),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", granite.describe),
    "llama": ("LlamaForCausalLM", llama.describe),
    "nemotron_h": ("NemotronHForCausalLM", nemotron_h.describe),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", qwen.describe),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", qwen.describe),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", qwen.describe),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", qwen.describe),
    "qwen3_next": ("Qwen3NextForCausalLM", qwen.describe),
}
MTP_HEADS: dict[str, Callable[[Config, ModelSpec], MtpSpec]] = {
    "nemotron_h": nemotron_h.describe_mtp,
    **{name: qwen.describe_mtp for name, (_, family) in _FAMILIES.items() if family is qwen.describe},
}


def describe(config: Config) -> ModelSpec:
    model_type, claimed = config.get("model_type"), config.get("architectures")
    if isinstance(model_type, str) and model_type in _FAMILIES:
        # Another head, such as a classifier's, is refused. A text model may keep its whole model's name.
        architecture, describe_family = _FAMILIES[model_type]
        stem = architecture.partition("For")[0]
        if claimed in (None, [f"{stem}ForCausalLM"], [f"{stem}ForConditionalGeneration"]):
            return describe_family(config)
    supported = ", ".join(f"{architecture} ({name})" for name, (architecture, _) in _FAMILIES.items())
    raise StartupError(
        f"{config.origin}: unknown architecture {claimed!r} with model_type {model_type!r}; "
        f"Moray serves {supported}"
    )
