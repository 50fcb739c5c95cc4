"""The one flat config that a family reads: a multimodal model's text part, with --hf-overrides applied."""

from collections.abc import Mapping
from typing import Any

from moray_worker.describe.config import Config

_OF_THE_WHOLE_MODEL = ("model_type", "architectures", "quantization_config", "tie_word_embeddings")


def text_config(config: Config, overrides: Mapping[str, Any] | None) -> Config:
    if not overrides:
        return Config(_flat(config), config.origin)
    changes = _flat(Config(overrides, "--hf-overrides"))
    # Of RoPE's two spellings, this one wins, and takes from the other only the base and the turned share.
    if "rope_parameters" in changes:
        changes["rope_scaling"] = changes.pop("rope_parameters")
    fields = _flat(config)
    if "rope_theta" in changes and fields.get("rope_parameters"):
        fields["rope_parameters"] = {
            **Config(fields).section("rope_parameters").fields,
            "rope_theta": changes["rope_theta"],
        }
    return Config(fields | changes, f"{config.origin} with --hf-overrides")


def _flat(config: Config) -> dict[str, Any]:
    text = {name: value for name, value in config.section("text_config").fields.items() if value is not None}
    whole = {name: config.get(name) for name in _OF_THE_WHOLE_MODEL if config.get(name)}
    return {**config.fields, **text, **whole}
