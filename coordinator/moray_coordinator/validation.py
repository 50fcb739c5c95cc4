"""The one validator. It checks types as well as bounds, so a front end may pass on whatever it parsed."""

import asyncio
import secrets
import uuid
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moray_coordinator.errors import InvalidRequest
from moray_coordinator.requests import Chat, Prompt, Request, ValidRequest
from moray_coordinator.text.template import ChatTemplate
from moray_coordinator.text.tokenizer import Tokenizer
from moray_worker.settings import MAX_TOP_LOGPROBS

MAX_CACHE_SALT_LENGTH = 1024
MAX_MESSAGES = 16384
MAX_REQUEST_ID_LENGTH = 128
MAX_STOP_LENGTH = 1024
MAX_STOPS = 64
MAX_STOP_TOKEN_IDS = 1024
MAX_TOKEN_IDS = 2**22
ROLES = ("system", "developer", "user", "assistant", "tool")

# Name: type, least, most.
_NUMBERS: dict[str, tuple[type, int, int]] = {
    "max_tokens": (int, 1, 2**63 - 1),
    "temperature": (float, 0, 1000),
    "top_k": (int, -1, 2**63 - 1),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64 - 1),
    "logprobs": (int, 0, MAX_TOP_LOGPROBS),
}
# The sampler works in float32, where dividing by less could overflow, and a tinier top_p would be 0.
_LEAST_TEMPERATURE = 1e-5
_LEAST_TOP_P = 1e-30


@dataclass(frozen=True)
class Validator:
    vocab_size: int
    eos_token_ids: Sequence[int]
    defaults: Mapping[str, Any]
    tokenizer: Tokenizer | None
    template: ChatTemplate | None

    async def validate(self, request: Request, max_model_len: int) -> ValidRequest:
        request_id = _checked_request_id(request.request_id)
        given = {name: value for name in _NUMBERS if (value := getattr(request, name)) is not None}
        check_sampling(given)
        sampling = {**self.defaults, **given}
        stop = self._checked_stops(request.stop)
        stop_token_ids = self.checked_ids("stop_token_ids", request.stop_token_ids, MAX_STOP_TOKEN_IDS)
        if not isinstance(request.ignore_eos, bool):
            raise InvalidRequest("ignore_eos", "must be true or false")
        cache_salt = _checked_cache_salt(request.cache_salt)
        if not isinstance(request.skip_prefix_cache, bool):
            raise InvalidRequest("skip_prefix_cache", "must be true or false")

        prompt = await self.encode(request.prompt, most_tokens=max_model_len - 1)
        if not prompt:
            raise InvalidRequest(_field_of(request.prompt), "is empty")
        return ValidRequest(
            request_id=request_id,
            prompt=array("i", prompt),
            max_tokens=min(sampling.get("max_tokens", max_model_len), max_model_len - len(prompt)),
            temperature=sampling["temperature"] if sampling["temperature"] >= _LEAST_TEMPERATURE else 0.0,
            top_k=sampling["top_k"] if 0 < sampling["top_k"] < self.vocab_size else 0,
            top_p=max(sampling["top_p"], _LEAST_TOP_P),
            min_p=sampling["min_p"],
            seed=sampling["seed"] % 2**64 if "seed" in sampling else secrets.randbits(64),
            stop=stop,
            stop_token_ids=frozenset(stop_token_ids).union(() if request.ignore_eos else self.eos_token_ids),
            logprobs=sampling.get("logprobs"),
            cache_salt=cache_salt,
            skip_prefix_cache=request.skip_prefix_cache,
            snapshot_positions=self.template.snapshot_positions(prompt) if self.template else (),
        )

    async def encode(
        self, prompt: Prompt, *, most_tokens: int = MAX_TOKEN_IDS, add_special_tokens: bool = True
    ) -> list[int]:
        """The prompt's tokens. Text is encoded in a thread, so that a long one pauses no stream."""
        field = _field_of(prompt)
        if isinstance(prompt, str):
            tokenizer = self._tokenizer_for_texts(field, [prompt], most_tokens)
            prompt = await asyncio.to_thread(tokenizer.encode, prompt, add_special_tokens)
        elif isinstance(prompt, Chat):
            self._tokenizer_for_texts(field, _message_contents(prompt.messages), most_tokens)
            if self.template is None:
                raise InvalidRequest(field, "cannot be used: the model has no chat template")
            prompt = await asyncio.to_thread(self.template.encode, prompt.messages)
        return self.checked_ids(field, prompt, most_tokens)

    def checked_ids(self, field: str, ids: Sequence[int], most: int = MAX_TOKEN_IDS) -> list[int]:
        if not isinstance(ids, Sequence) or isinstance(ids, str):
            raise InvalidRequest(field, "must be a list of token ids")
        if len(ids) > most:
            raise InvalidRequest(field, f"has {len(ids)} tokens, and at most {most} fit")
        ids = list(ids)
        if ids and (set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= self.vocab_size):
            wrong = next(each for each in ids if type(each) is not int or not 0 <= each < self.vocab_size)
            raise InvalidRequest(
                field, f"must hold token ids from 0 to {self.vocab_size - 1}, but holds {wrong!r:.40}"
            )
        return ids

    def tokenizer_for(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest(field, "cannot be used: the model has no tokenizer")
        return self.tokenizer

    def _tokenizer_for_texts(self, field: str, texts: list[str], most_tokens: int) -> Tokenizer:
        tokenizer = self.tokenizer_for(field)
        length = sum(map(len, texts))
        if length > most_tokens * tokenizer.longest_token_length:
            raise InvalidRequest(field, f"has {length} characters, and at most {most_tokens} tokens fit")
        for text in texts:
            _check_text(field, text)
        return tokenizer

    def _checked_stops(self, stops: Sequence[str]) -> tuple[str, ...]:
        if not isinstance(stops, Sequence) or isinstance(stops, str) or len(stops) > MAX_STOPS:
            raise InvalidRequest("stop", f"must be a list of at most {MAX_STOPS} strings")
        for stop in stops:
            self.tokenizer_for("stop")
            _check_text("stop", stop)
            if not 1 <= len(stop) <= MAX_STOP_LENGTH:
                raise InvalidRequest("stop", f"must hold strings of 1 to {MAX_STOP_LENGTH} characters")
        return tuple(stops)


def check_sampling(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        kind, least, most = _NUMBERS[name]
        if type(value) not in (kind, int) or not least <= value <= most:  # NaN fails every comparison.
            noun = "whole number" if kind is int else "number"
            raise InvalidRequest(name, f"must be a {noun} from {least} to {most}, but is {value!r:.40}")
    if values.get("top_p") == 0:
        raise InvalidRequest("top_p", "must be above 0")


def _field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def _checked_cache_salt(given: str | None) -> str:
    if given is None:
        return ""
    _check_text("cache_salt", given)
    # An empty one is most likely a tenant's missing name, and must not join everyone without a salt.
    if not 1 <= len(given) <= MAX_CACHE_SALT_LENGTH:
        raise InvalidRequest("cache_salt", f"must have 1 to {MAX_CACHE_SALT_LENGTH} characters")
    return given


def _checked_request_id(given: str | None) -> str:
    if given in (None, ""):
        return uuid.uuid4().hex
    if not isinstance(given, str) or len(given) > MAX_REQUEST_ID_LENGTH or not given.isprintable():
        raise InvalidRequest("request_id", f"must be at most {MAX_REQUEST_ID_LENGTH} printable characters")
    return given


def _message_contents(messages: Sequence[dict[str, Any]]) -> list[str]:
    if not isinstance(messages, Sequence) or not 1 <= len(messages) <= MAX_MESSAGES:
        raise InvalidRequest("messages", f"must be a list of 1 to {MAX_MESSAGES} messages")
    for index, message in enumerate(messages):
        # Templates splice the role into their markup, so it cannot be free text.
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise InvalidRequest(f"messages[{index}].role", f"must be one of {', '.join(ROLES)}")
        if not isinstance(message.get("content"), str):
            raise InvalidRequest(f"messages[{index}].content", "must be text")
    return [message["content"] for message in messages]


def _check_text(field: str, text: str) -> None:
    try:
        str.encode(text)
    except (TypeError, UnicodeEncodeError):
        raise InvalidRequest(field, "must hold valid Unicode text") from None
