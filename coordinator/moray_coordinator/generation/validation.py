"""The one validator. It checks types as well as bounds, so a front end may pass on whatever it parsed."""

import asyncio
import random
import time
import uuid
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from moray_coordinator.chat.conversation import Chat, Conversation, check_chat
from moray_coordinator.chat.dialect import Dialect
from moray_coordinator.chat.tool_schemas import Rigour, rigours_for
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.generation.request import Prompt, Request, ValidRequest
from moray_coordinator.text.grammar import Constraint, GrammarBuilder
from moray_coordinator.text.json_values import checked_json
from moray_coordinator.text.tokenizer import Tokenizer
from moray_worker.contract.settings import MAX_TOP_LOGPROBS

MAX_CACHE_SALT_LENGTH = 1024
MAX_LOGIT_BIASES = 2**16
MAX_REQUEST_ID_LENGTH = 128
MAX_SAMPLES = 128
MAX_STOP_LENGTH = 1024
MAX_STOPS = 64
MAX_STOP_TOKEN_IDS = 1024
MAX_TOKEN_IDS = 2**22

# Name: type, least, most.
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, 2**63 - 1),
    "temperature": (float, 0, 1000),
    "top_k": (int, -1, 2**63 - 1),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64 - 1),
    "logprobs": (int, 0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_TOP_LOGPROBS),
    "n": (int, 1, MAX_SAMPLES),
    "min_tokens": (int, 0, 2**31 - 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.001, 1000),
    "truncate_prompt_tokens": (int, -1, 2**63 - 1),
}
_SWITCHES = (
    "ignore_eos",
    "skip_prefix_cache",
    "add_special_tokens",
    "skip_special_tokens",
    "include_stop_str_in_output",
)
_PASSED_ON = ("prompt_logprobs", "n", "presence_penalty", "frequency_penalty", "repetition_penalty")
_MAX_MESSAGES_BYTES = 2**26
# The sampler works in float32, where dividing by less could overflow, and a tinier top_p would be 0.
_LEAST_TEMPERATURE = 1e-5
_LEAST_TOP_P = 1e-30


@dataclass(frozen=True)
class Validator:
    vocab_size: int
    eos_token_ids: Sequence[int]
    defaults: Mapping[str, Any]
    tokenizer: Tokenizer | None
    dialect: Dialect | None
    seeds: random.Random = field(default_factory=random.Random)  # For requests that have none.

    async def validate(self, request: Request, max_model_len: int) -> ValidRequest:
        arrived_at = time.monotonic()
        request_id = _checked_request_id(request.request_id)
        given = {name: value for name in _NUMBERS if (value := getattr(request, name)) is not None}
        check_sampling(given)
        sampling = {**self.defaults, **given}
        stop = self._checked_stops(request.stop)
        stop_token_ids = self.checked_ids("stop_token_ids", request.stop_token_ids, MAX_STOP_TOKEN_IDS)
        for name in _SWITCHES:
            if not isinstance(getattr(request, name), bool):
                raise InvalidRequest(name, "must be true or false")
        logit_bias = self._checked_logit_bias(request.logit_bias)
        cache_salt = _checked_cache_salt(request.cache_salt)

        room, kept = max_model_len - 1, sampling.get("truncate_prompt_tokens")
        prompt, conversation = await self._encode(
            request.prompt, MAX_TOKEN_IDS if kept else room, request.add_special_tokens
        )
        if kept:
            prompt = prompt[-min(kept, room) if kept > 0 else -room :]
        if not prompt:
            raise InvalidRequest(_field_of(request.prompt), "is empty")
        max_tokens = min(sampling.get("max_tokens", max_model_len), max_model_len - len(prompt))
        if sampling.get("min_tokens", 0) > given.get("max_tokens", max_model_len):
            raise InvalidRequest("min_tokens", f"is over max_tokens ({given.get('max_tokens', max_tokens)})")
        grammar = ""
        if request.constraint or (conversation and conversation.must_call):
            grammar = await asyncio.to_thread(self._grammar, request.constraint, conversation, prompt)
        tokens, make_parser = array("i", prompt), None
        if conversation and self.dialect:
            make_parser = self.dialect.parser_maker(conversation, tokens, constrained=bool(grammar))
        # Once a grammar is complete it allows only an end token, so that has to end the reply.
        eos_token_ids = () if request.ignore_eos and not grammar else self.eos_token_ids
        return ValidRequest(
            request_id=request_id,
            prompt=tokens,
            max_tokens=max_tokens,
            temperature=sampling["temperature"] if sampling["temperature"] >= _LEAST_TEMPERATURE else 0.0,
            top_k=sampling["top_k"] if 0 < sampling["top_k"] < self.vocab_size else 0,
            top_p=max(sampling["top_p"], _LEAST_TOP_P),
            min_p=sampling["min_p"],
            seed=sampling["seed"] % 2**64 if "seed" in sampling else self.seeds.getrandbits(64),
            stop=stop,
            stop_token_ids=frozenset(stop_token_ids).union(eos_token_ids),
            logprobs=sampling.get("logprobs"),
            cache_salt=cache_salt,
            # A cached prefix has no logits left to score its tokens with.
            skip_prefix_cache=request.skip_prefix_cache or "prompt_logprobs" in sampling,
            snapshot_positions=self.dialect.template.snapshot_positions(prompt) if self.dialect else (),
            min_tokens=min(sampling.get("min_tokens", 0), max_tokens),
            logit_bias=logit_bias,
            grammar=grammar,
            make_parser=make_parser,
            skip_special_tokens=request.skip_special_tokens,
            include_stop_str_in_output=request.include_stop_str_in_output,
            arrived_at=arrived_at,
            **{name: sampling[name] for name in _PASSED_ON if name in sampling},
        )

    async def encode(self, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
        return (await self._encode(prompt, MAX_TOKEN_IDS, add_special_tokens))[0]

    async def _encode(
        self, prompt: Prompt, most_tokens: int, add_special_tokens: bool
    ) -> tuple[list[int], Conversation | None]:
        """Text is encoded in a thread, so that a long one pauses no stream."""
        field, conversation = _field_of(prompt), None
        if isinstance(prompt, str):
            tokenizer = self._tokenizer_for_texts(field, [prompt], most_tokens)
            prompt = await asyncio.to_thread(tokenizer.encode, prompt, add_special_tokens)
        elif isinstance(prompt, Chat):
            prompt, conversation = await asyncio.to_thread(self._encode_chat, prompt, most_tokens)
        return self.checked_ids(field, prompt, most_tokens), conversation

    def _encode_chat(self, chat: Chat, most_tokens: int) -> tuple[list[int], Conversation]:
        conversation = check_chat(chat)
        self._tokenizer_for_texts(
            "messages", [each["content"] for each in conversation.messages], most_tokens
        )
        checked_json("messages", conversation.messages, _MAX_MESSAGES_BYTES)
        if self.dialect is None:
            raise InvalidRequest("messages", "cannot be used: the model has no chat template")
        return self.dialect.encode(conversation), conversation

    def _grammar(self, constraint: Constraint | None, chat: Conversation | None, prompt: list[int]) -> str:
        field = constraint.field if constraint else "tools"
        self.tokenizer_for(field)
        if not self.eos_token_ids:
            raise InvalidRequest(field, "cannot be used: the model has no end token")
        if chat and chat.continue_final_message:
            raise InvalidRequest(field, "cannot go with continue_final_message")

        def write(rigour: Rigour) -> str:
            builder = GrammarBuilder()
            answer = builder.constraint(constraint) if constraint else None
            if chat and self.dialect:
                answer = self.dialect.frame(builder, None if chat.must_call else answer, chat, prompt, rigour)
            return builder.finish(field, answer or "")

        *stricter, loosest = rigours_for(chat.callable_tools if chat else [])
        for rigour in stricter:
            with suppress(InvalidRequest):
                return write(rigour)
        return write(loosest)

    def _checked_logit_bias(self, given: Any) -> dict[int, float]:
        if not isinstance(given, Mapping):
            raise InvalidRequest("logit_bias", "must map token ids to numbers")
        self.checked_ids("logit_bias", list(given), MAX_LOGIT_BIASES)
        if not all(type(bias) in (int, float) and bias == bias for bias in given.values()):
            raise InvalidRequest("logit_bias", "must map token ids to numbers")
        return {token: float(min(100, max(-100, bias))) for token, bias in given.items()}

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
    if values.get("truncate_prompt_tokens") == 0:
        raise InvalidRequest("truncate_prompt_tokens", "must be above 0, or -1")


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


def _check_text(field: str, text: str) -> None:
    try:
        str.encode(text)
    except (TypeError, UnicodeEncodeError):
        raise InvalidRequest(field, "must hold valid Unicode text") from None
