"""vLLM's shapes for the options of a request."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class StructuredOutputsParams:
    """Set one of them."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


@dataclass(kw_only=True)
class SamplingParams:
    """With vLLM's defaults, which take the place of the model's own. None leaves a value to the model."""

    n: int = 1
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # The server ignores it too.
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    skip_reading_prefix_cache: bool | None = None


def options_of(params: SamplingParams) -> dict[str, Any]:
    """By the client's names."""
    options = dict(vars(params))
    del options["detokenize"], options["spaces_between_special_tokens"]
    options["skip_prefix_cache"] = options.pop("skip_reading_prefix_cache")
    if structure := options.pop("structured_outputs"):
        options |= vars(structure)
        schema = options.pop("json")
        options["json_schema"] = json.loads(schema) if isinstance(schema, str) else schema
    return options
