"""What the coordinator knows of the served model: everything but its weights."""

import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from moray_coordinator.chat.conversation import Chat, check_chat
from moray_coordinator.chat.dialect import choose_dialect, find_end_tokens
from moray_coordinator.errors import InvalidRequest, checked
from moray_coordinator.generation.prompts import PromptEncoder
from moray_coordinator.generation.validation import Validator
from moray_coordinator.settings import ServerSettings
from moray_coordinator.text.from_gguf import load_gguf_text
from moray_coordinator.text.template import ChatTemplate, load_chat_template, read_named_tokens
from moray_coordinator.text.tokenizer import Tokenizer, load_tokenizer
from moray_worker.contract.errors import StartupError, as_startup_error
from moray_worker.contract.sampling import Sampling
from moray_worker.describe.config import read_json
from moray_worker.describe.download import download_metadata
from moray_worker.describe.metadata import Checkpoint

log = structlog.get_logger()


@dataclass(frozen=True)
class ServedModel:
    name: str
    model_type: str
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    validator: Validator
    names: tuple[str, ...]  # All that it answers to. Replies use the first.
    source: str  # The folder, file or Hugging Face name.

    @property
    def prompts(self) -> PromptEncoder:
        return self.validator.prompts


def load_served_model(
    name: str, checkpoint: Checkpoint, settings: ServerSettings | None = None
) -> ServedModel:
    settings = settings or ServerSettings.model_construct(model=name)
    tokenizer, template, named_tokens = _load_text(checkpoint, settings)
    dialect = None
    if tokenizer and template:
        parsers = settings.reasoning_parser, settings.tool_call_parser
        dialect = choose_dialect(template, tokenizer, *parsers, bool(settings.chat_template))
    if tokenizer is None:
        log.warning("the model has no tokenizer.json, so only token ids go in and come out")
    end_tokens = find_end_tokens(tokenizer, named_tokens, dialect) if tokenizer else []
    validator = Validator(
        prompts=PromptEncoder(checkpoint.vocab_size, tokenizer, dialect, _template_defaults(settings)),
        eos_token_ids=tuple(dict.fromkeys([*checkpoint.stop_token_ids, *end_tokens])),
        defaults=_sampling_defaults(checkpoint, settings),
        seeds=random.Random(settings.seed),
        heeds_priority=settings.scheduling_policy == "priority",
    )
    names = tuple(settings.served_model_name) or (name,)
    return ServedModel(names[0], checkpoint.model_type, tokenizer, template, validator, names, name)


def _load_text(
    checkpoint: Checkpoint, settings: ServerSettings
) -> tuple[Tokenizer | None, ChatTemplate | None, dict[str, str]]:
    """Also returns the tokens that the tokenizer's own files name."""
    source = _template_source(settings.chat_template) if settings.chat_template else None
    if checkpoint.gguf and not settings.tokenizer:
        return *load_gguf_text(checkpoint.gguf, checkpoint.vocab_size, source), {}
    folder = checkpoint.folder
    if given := settings.tokenizer:
        hub = settings.hub._replace(revision=checkpoint.commit if given == settings.model else None)
        folder = Path(given) if os.path.isdir(given) else download_metadata(given, hub)
    tokenizer = load_tokenizer(folder, checkpoint.vocab_size)
    if given and tokenizer is None:
        raise StartupError(f"--tokenizer {given} has no tokenizer.json")
    template = load_chat_template(folder, tokenizer, source) if tokenizer else None
    return tokenizer, template, read_named_tokens(folder)


def _template_source(given: str) -> str:
    if "{" in given and not os.path.isfile(given):
        return given
    with as_startup_error(OSError, ValueError, saying="cannot read --chat-template"):
        return Path(given).read_text(encoding="utf-8-sig")


def _generation_config(checkpoint: Checkpoint, whose: str) -> dict[str, Any]:
    if whose in ("auto", "vllm"):
        return checkpoint.generation_config if whose == "auto" else {}
    return read_json(Path(whose, "generation_config.json"), required=True)


def _sampling_defaults(checkpoint: Checkpoint, settings: ServerSettings) -> dict[str, Any]:
    config = _generation_config(checkpoint, settings.generation_config)
    overrides = settings.override_generation_config
    defaults: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    own = {
        name: config.get(name) for name in (*defaults, "repetition_penalty", "do_sample", "max_new_tokens")
    }
    for source, given in (("generation_config.json", own), ("--override-generation-config", overrides)):
        given = {name: value for name, value in given.items() if value is not None}
        if given.pop("do_sample", True) is False:
            given["temperature"] = 0.0
        if "max_new_tokens" in given:
            given["max_tokens"] = given.pop("max_new_tokens")
        with as_startup_error(InvalidRequest, saying=source):
            if shaping := given.keys() & {"n", "seed", "logprobs", "prompt_logprobs"}:
                raise InvalidRequest(min(shaping), "is for each request to choose")
            defaults |= checked(Sampling, given, vocab_size=checkpoint.vocab_size).model_dump(
                exclude_unset=True
            )
    return defaults


def _template_defaults(settings: ServerSettings) -> dict[str, Any]:
    given = settings.default_chat_template_kwargs
    with as_startup_error(InvalidRequest, saying="--default-chat-template-kwargs"):
        check_chat(Chat([{"role": "user", "content": ""}], chat_template_kwargs=given))
    return given
