"""What the coordinator knows of the served model: everything but its weights."""

from dataclasses import dataclass
from typing import Any

import structlog

from moray_coordinator.errors import InvalidRequest
from moray_coordinator.text.template import ChatTemplate, load_chat_template
from moray_coordinator.text.tokenizer import Tokenizer, load_tokenizer
from moray_coordinator.validation import Validator, check_sampling
from moray_worker.checkpoint.metadata import Checkpoint
from moray_worker.errors import StartupError

log = structlog.get_logger()


@dataclass(frozen=True)
class ServedModel:
    name: str
    model_type: str
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    validator: Validator


def load_served_model(name: str, checkpoint: Checkpoint) -> ServedModel:
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.vocab_size)
    template = load_chat_template(checkpoint.folder, tokenizer) if tokenizer else None
    if tokenizer is None:
        log.warning("the model has no tokenizer.json, so only token ids go in and come out")
    validator = Validator(
        vocab_size=checkpoint.vocab_size,
        eos_token_ids=checkpoint.stop_token_ids,
        defaults=_sampling_defaults(checkpoint.generation_config),
        tokenizer=tokenizer,
        template=template,
    )
    return ServedModel(name, checkpoint.model_type, tokenizer, template, validator)


def _sampling_defaults(config: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    defaults |= {name: config[name] for name in defaults if config.get(name) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if config.get("max_new_tokens") is not None:
        defaults["max_tokens"] = config["max_new_tokens"]
    if config.get("repetition_penalty") not in (None, 1):
        log.warning("repetition_penalty in generation_config.json is not applied")
    try:
        check_sampling(defaults)
    except InvalidRequest as error:
        raise StartupError(f"generation_config.json: {error}") from None
    return defaults
