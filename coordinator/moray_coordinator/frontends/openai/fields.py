"""Reads the fields that the generating routes share. The validator checks their values."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import structlog

from moray_coordinator.errors import InvalidRequest, UnknownModel
from moray_coordinator.model import ServedModel
from moray_coordinator.text.grammar import Constraint
from moray_coordinator.text.json_values import parse_json

log = structlog.get_logger()

Body = dict[str, Any]

# These have the same names in `Request`.
_SAMPLING = (
    *("max_tokens", "min_tokens", "n", "seed", "temperature", "top_k", "top_p", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "stop_token_ids", "ignore_eos"),
    *("prompt_logprobs", "skip_special_tokens", "include_stop_str_in_output", "truncate_prompt_tokens"),
    *("cache_salt", "skip_prefix_cache", "request_id"),
)
# These would change the answer. Each may have the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("use_beam_search", "background"), (False,)),
    **dict.fromkeys(("length_penalty", "typical_p", "repeat_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "mirostat", "top_a"), (0,)),
    **dict.fromkeys(("suffix", "chat_template", "previous_response_id", "conversation"), ("",)),
    **dict.fromkeys(("bad_words", "logits_processors", "documents", "functions", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("mm_processor_kwargs", "vllm_xargs", "kv_transfer_params"), ({},)),
    **dict.fromkeys(("allowed_token_ids", "prompt_embeds", "structural_tag", "thinking_token_budget"), ()),
    **dict.fromkeys(("audio", "web_search_options", "guided_whitespace_pattern", "repetition_detection"), ()),
    **dict.fromkeys(("previous_input_messages", "context_management"), ([],)),
    "function_call": ("none",),
    "modalities": (["text"],),
    "truncation": ("disabled",),
    "truncation_side": ("left",),
    "verbosity": ("medium",),
}
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "priority", "prediction", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "spaces_between_special_tokens", "max_tool_calls"),
    "guided_decoding_backend",
}
_CONSTRAINT_KINDS: dict[str, Any] = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
}
_ANY_OBJECT = {"type": "object"}
_MOST_WARNINGS = 100
_warned_of: set[str] = set()


@dataclass(frozen=True)
class Streaming:
    on: bool
    final_usage: bool
    running_usage: bool


def take(body: Body, names: Collection[str]) -> Body:
    """Every reader here removes what it reads, so that `refuse_the_rest` sees what none of them knew."""
    return {name: body.pop(name) for name in names if name in body}


def take_switch(body: Body, name: str, default: bool = False) -> bool:
    value = body.pop(name, default)
    if not isinstance(value, bool):
        raise InvalidRequest(name, "must be true or false")
    return value


def take_object(body: Body, name: str) -> Body:
    value = body.pop(name, {})
    if not isinstance(value, dict):
        raise InvalidRequest(name, "must be an object")
    return {key: item for key, item in value.items() if item is not None}


@contextmanager
def errors_renamed(names: Mapping[str, str]) -> Iterator[None]:
    """Makes an error name a field as this route does."""
    try:
        yield
    except InvalidRequest as error:
        if error.field in names:
            raise InvalidRequest(names[error.field], str(error).removeprefix(f"{error.field} ")) from None
        raise


def check_model(body: Body, model: ServedModel) -> None:
    name = body.pop("model", "")
    if name != "" and name not in model.names:
        raise UnknownModel("model", f"{name!r:.200} does not exist; this server has {', '.join(model.names)}")


def take_streaming(body: Body) -> Streaming:
    options = take_object(body, "stream_options")
    usage = take_switch(options, "include_usage")
    return Streaming(
        take_switch(body, "stream"), usage, take_switch(options, "continuous_usage_stats") and usage
    )


def take_sampling(body: Body, request_id: str | None) -> Body:
    """Arguments for `Request`."""
    sampling = {"request_id": request_id} | take(body, _SAMPLING)
    if body.pop("best_of", 1) not in (1, sampling.get("n")):
        raise InvalidRequest("best_of", "is not supported")
    stop = body.pop("stop", ())
    sampling["stop"] = ([stop] if stop else ()) if isinstance(stop, str) else stop
    biases = take_object(body, "logit_bias").items()
    sampling["logit_bias"] = {
        int(key) if key.isdecimal() and len(key) < 20 else key: bias for key, bias in biases
    }
    sampling["constraint"] = _take_constraint(body)
    return sampling


def refuse_the_rest(body: Body) -> None:
    for name, value in body.items():
        if name in _UNSUPPORTED:
            if value not in _UNSUPPORTED[name]:
                raise InvalidRequest(name, "is not supported")
        elif name not in _HARMLESS and name[:100] not in _warned_of and len(_warned_of) < _MOST_WARNINGS:
            _warned_of.add(name[:100])
            log.warning(
                "a request had a field that Moray does not know, and ignores", field=ascii(name[:100])
            )


def _take_constraint(body: Body) -> Constraint | None:
    found = [_response_format(take_object(body, "response_format"))]
    options = take_object(body, "structured_outputs")
    if take_switch(options, "json_object"):
        found.append(Constraint("json_schema", _ANY_OBJECT, "structured_outputs.json_object"))
    for key, kind in _CONSTRAINT_KINDS.items():
        for field, value in (
            (f"structured_outputs.{key}", options.pop(key, None)),
            (f"guided_{key}", body.pop(f"guided_{key}", None)),
        ):
            if value is not None:
                is_json_text = key == "json" and isinstance(value, str)
                found.append(Constraint(kind, parse_json(field, value) if is_json_text else value, field))
    for name, value in options.items():
        if value and name != "disable_fallback":
            raise InvalidRequest(f"structured_outputs.{name!s:.100}", "is not supported")
    constraints = [each for each in found if each]
    if len(constraints) > 1:
        raise InvalidRequest(constraints[1].field, f"cannot go with {constraints[0].field}")
    return constraints[0] if constraints else None


def _response_format(given: Body) -> Constraint | None:
    match given.get("type") if given else "text":
        case "text":
            return None
        case "json_object":
            return Constraint("json_schema", _ANY_OBJECT, "response_format")
        case "json_schema":
            return Constraint(
                "json_schema", take_object(given, "json_schema").get("schema"), "response_format"
            )
    raise InvalidRequest("response_format.type", "must be text, json_object or json_schema")
