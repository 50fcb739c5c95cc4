"""The supported families, by their configs' `model_type`. Loads no torch."""

from collections.abc import Callable

from moray_worker.contract.errors import StartupError
from moray_worker.describe.config import Config
from moray_worker.describe.families import falcon_h1, gpt_oss, granite, llama, nemotron_h
from moray_worker.describe.spec import ModelSpec

_FAMILIES: dict[str, tuple[str, Callable[[Config], ModelSpec]]] = {
    "falcon_h1": ("FalconH1ForCausalLM", falcon_h1.describe),
    "gpt_oss": ("GptOssForCausalLM", gpt_oss.describe),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", granite.describe),
    "llama": ("LlamaForCausalLM", llama.describe),
    "nemotron_h": ("NemotronHForCausalLM", nemotron_h.describe),
}


def describe(config: Config) -> ModelSpec:
    model_type, claimed = config.get("model_type"), config.get("architectures")
    for known_type, (architecture, describe_family) in _FAMILIES.items():
        if model_type == known_type and claimed in (None, [architecture]):
            return describe_family(config)
    supported = ", ".join(f"{architecture} ({name})" for name, (architecture, _) in _FAMILIES.items())
    raise StartupError(
        f"{config.origin}: unknown architecture {claimed!r} with model_type {model_type!r}; "
        f"Moray serves {supported}"
    )
