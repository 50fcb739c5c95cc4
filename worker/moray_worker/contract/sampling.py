"""Every option of a request, declared once. Its bounds, its error and its OpenAPI schema follow from here.

The protocols' `Sampling` messages are read and written by these names.
"""

import math
from collections.abc import Collection, Mapping, MutableSequence
from itertools import islice
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from moray_worker.contract.settings import MAX_TOP_LOGPROBS

_MOST_ITEMS = 2**18
_MOST_SHARDED_TOP_K = 256  # As the kernels have it.
_Ids = TypeVar("_Ids", bound=Collection[int])


def check_token_ids(ids: _Ids, vocab_size: int) -> _Ids:
    for extreme in (min(ids), max(ids)) if ids else ():
        if not 0 <= extreme < vocab_size:
            raise ValueError(f"must hold token ids from 0 to {vocab_size - 1}, but holds {extreme!s:.40}")
    return ids


def _vocab_size(info: ValidationInfo) -> int:
    return info.context["vocab_size"] if info.context else 2**31


def _not_zero(value: int) -> int:
    if not value:
        raise ValueError("must be above 0, or -1")
    return value


def _clamped(bias: float) -> float:
    return bias if -100 <= bias <= 100 else math.copysign(100, bias)


def _listed(given: Any) -> Any:
    return ([given] if given else []) if isinstance(given, str) else given


_IN_VOCABULARY = AfterValidator(lambda ids, info: check_token_ids(ids, _vocab_size(info)))
_Logprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(allow_inf_nan=True, ge=-math.inf), AfterValidator(_clamped)]  # All but NaN.
_Word = Annotated[str, Field(min_length=1, max_length=128)]


class Sampling(BaseModel):
    """The defaults here do nothing to the logits. A server puts the model's own in their place."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    n: int = Field(default=1, ge=1, le=128)
    """Replies to sample. Reply i has the seed plus i."""
    # The sampler works in float32, where dividing by less could overflow, and a tinier top_p would be 0.
    temperature: Annotated[float, Field(ge=0, le=1000), AfterValidator(lambda t: t * (t >= 1e-5))] = 0.0
    """Under 0.00001, the likeliest token is picked."""
    top_p: Annotated[float, Field(gt=0, le=1), AfterValidator(lambda p: max(p, 1e-30))] = 1.0
    """Keep the likeliest tokens that add up to this."""
    top_k: Annotated[int, Field(ge=-1), AfterValidator(lambda k, info: k * (0 < k < _vocab_size(info)))] = 0
    """Keep the k likeliest tokens. 0 and -1 keep all."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Drop tokens less likely than this share of the likeliest."""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), AfterValidator(lambda seed: seed % 2**64)] = 0
    """Repeats a reply."""

    logit_bias: Annotated[
        dict[Annotated[int, Field(strict=False)], _Bias],
        Field(max_length=2**16, fail_fast=True),
        _IN_VOCABULARY,
    ] = Field(default_factory=dict)
    """Added to the logits of these token ids, and clamped to ±100."""
    repetition_penalty: float = Field(default=1.0, ge=0.001, le=1000)
    """Divides positive logits, and multiplies negative ones, of tokens in the prompt or reply."""
    presence_penalty: _Penalty = 0.0
    """Taken once from the logit of each token in the reply."""
    frequency_penalty: _Penalty = 0.0
    """Taken from a token's logit for each time that it came in the reply."""
    allowed_token_ids: Annotated[
        list[int], Field(min_length=1, max_length=_MOST_ITEMS, fail_fast=True), _IN_VOCABULARY
    ] = Field(default_factory=list)
    """No other token is drawn."""
    bad_words: list[_Word] = Field(default_factory=list, max_length=1024, fail_fast=True)
    """The reply never completes the tokens of one of these, with or without a space before it."""

    max_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    """Lowered to the room that the prompt leaves in the context."""
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    """Nothing stops the reply before it has this many tokens."""
    thinking_token_budget: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    """A chat's reasoning is closed once it has this many tokens. -1 sets no limit."""
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1024)]],
        Field(max_length=64, fail_fast=True),
        BeforeValidator(_listed, json_schema_input_type=str | list[str]),
    ] = Field(default_factory=list)
    """The text ends just before the first of these to be completed."""
    stop_token_ids: Annotated[list[int], Field(max_length=1024, fail_fast=True), _IN_VOCABULARY] = Field(
        default_factory=list
    )
    """The reply ends on one of these, whose text is left out."""
    ignore_eos: bool = False
    """Carry on past the model's own end tokens."""

    logprobs: _Logprobs | None = None
    """Gives each token's logprob under the model's own distribution, and this many of the likeliest."""
    prompt_logprobs: _Logprobs | None = None
    """The same, for each token of the prompt but the first."""
    include_stop_str_in_output: bool = False
    """Keep the stop's text."""
    skip_special_tokens: bool = True
    """False spells special tokens out."""

    add_special_tokens: bool = True
    """Whether the tokenizer adds its own tokens to a text prompt."""
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), AfterValidator(_not_zero)] | None = None
    """Keep only the prompt's last tokens. -1 keeps as many as fit."""
    # An empty salt is most likely a tenant's missing name, and must not join everyone without one.
    cache_salt: str = Field(default="", min_length=1, max_length=1024)
    """Only requests with the same salt share cached prefixes."""
    skip_prefix_cache: bool = False
    """Neither read the prefix cache nor add to it."""
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    """Lower goes first among those that wait, on a server with --scheduling-policy priority."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    @property
    def has_top_p(self) -> bool:
        return not self.is_greedy and self.top_p < 1

    @property
    def has_large_top_k(self) -> bool:
        """Too large for ranks to draw from their own shares of the logits."""
        return not self.is_greedy and self.top_k > _MOST_SHARDED_TOP_K

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def options_in(message: Any) -> dict[str, Any]:
    """The fields that are set in a protocol's message, as plain values. One that is too long stays so."""
    options = {field.name: value for field, value in message.ListFields()}
    for name, value in options.items():
        if isinstance(value, Mapping):
            options[name] = dict(islice(value.items(), _MOST_ITEMS + 1))
        elif isinstance(value, MutableSequence):
            options[name] = value[: _MOST_ITEMS + 1]
    return options
