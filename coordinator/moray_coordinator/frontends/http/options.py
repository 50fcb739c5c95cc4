"""What the bodies of all generating routes share: every sampling option, at their top level."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import structlog
from aiohttp import web
from pydantic import ConfigDict

from moray_coordinator.errors import InvalidRequest
from moray_coordinator.frontends.http.body import COORDINATOR, Body
from moray_coordinator.generation.reply import Replies
from moray_coordinator.generation.request import Prompt, Request
from moray_coordinator.text.grammar import Constraint
from moray_worker.contract.sampling import Sampling

log = structlog.get_logger()

# These would change the answer. Each may have the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("use_beam_search", "background"), (False,)),
    **dict.fromkeys(("length_penalty", "typical_p", "repeat_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "mirostat", "top_a"), (0,)),
    **dict.fromkeys(("suffix", "chat_template", "previous_response_id", "conversation"), ("",)),
    **dict.fromkeys(("logits_processors", "documents", "functions", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("mm_processor_kwargs", "vllm_xargs", "kv_transfer_params"), ({},)),
    **dict.fromkeys(("prompt_embeds", "structural_tag"), ()),
    **dict.fromkeys(("audio", "web_search_options", "guided_whitespace_pattern", "repetition_detection"), ()),
    **dict.fromkeys(("previous_input_messages", "context_management"), ([],)),
    "function_call": ("none",),
    "modalities": (["text"],),
    "truncation": ("disabled",),
    "truncation_side": ("left",),
    "verbosity": ("medium",),
}
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "prediction", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "spaces_between_special_tokens", "max_tool_calls"),
    "guided_decoding_backend",
}
_MOST_WARNINGS = 100
_warned_of: set[str] = set()


def _add_sampling(schema: dict[str, Any]) -> None:
    for name, option in Sampling.model_json_schema()["properties"].items():
        option.pop("default", None)  # It is the model's own.
        schema["properties"].setdefault(name, option)


class Generating(Body):
    model_config = ConfigDict(json_schema_extra=_add_sampling)

    stream: bool = False
    request_id: str = ""
    """Names the request in the logs, in place of X-Request-Id."""

    async def replies(
        self,
        call: web.Request,
        prompts: Sequence[Prompt],
        constraint: Constraint | None = None,
        own_names: Mapping[str, str] = {},
        **options: Any,
    ) -> Replies:
        """`options` outweigh the body's. `own_names` are the route's names for fields, for errors."""
        refuse_unsupported(self.others)
        options = {name: self.others[name] for name in self.others.keys() & Sampling.model_fields} | options
        given = {name: value for name, value in options.items() if value is not None}
        request = Request(prompts, given, constraint, self.request_id or call.headers.get("X-Request-Id"))
        try:
            return await call.app[COORDINATOR].replies_to(request)
        except InvalidRequest as error:
            error.field = own_names.get(error.field, error.field)
            raise


def refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if name in fields and fields[name] not in _UNSUPPORTED[name]:
            raise InvalidRequest(name, "is not supported")
    for name in fields.keys() - _UNSUPPORTED.keys() - _HARMLESS - Sampling.model_fields.keys():
        if len(_warned_of) >= _MOST_WARNINGS:
            break
        if (name := ascii(name[:100])) not in _warned_of:
            _warned_of.add(name)
            log.warning("a request had a field that Moray does not know, and ignores", field=name)


@lru_cache(maxsize=256)
def note_hosted_tool(kind: str) -> None:
    log.warning("a request offered a hosted tool, which Moray lacks and leaves out of the prompt", type=kind)
