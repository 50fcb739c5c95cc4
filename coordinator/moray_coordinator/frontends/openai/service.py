"""The routes that generate nothing."""

import time
from typing import Any

from aiohttp import web

from moray_coordinator import __version__
from moray_coordinator.errors import InvalidRequest, Unavailable
from moray_coordinator.frontends.openai import fields
from moray_coordinator.frontends.openai.chat import take_chat
from moray_coordinator.frontends.openai.logprobs import LogprobWriter
from moray_coordinator.frontends.openai.wire import COORDINATOR, describe_error, json_response, read_body

routes = web.RouteTableDef()

_STARTED_AT = int(time.time())


@routes.get("/v1/models")
async def models(call: web.Request) -> web.Response:
    names = call.app[COORDINATOR].model.names
    return json_response({"object": "list", "data": [_model_card(call, name) for name in names]})


@routes.get("/v1/models/{name:.+}")
async def model(call: web.Request) -> web.Response:
    fields.check_model({"model": call.match_info["name"]}, call.app[COORDINATOR].model)
    return json_response(_model_card(call, call.match_info["name"]))


def _model_card(call: web.Request, name: str) -> dict[str, Any]:
    coordinator = call.app[COORDINATOR]
    return {
        "id": name,
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "moray",
        "root": coordinator.model.source,
        "parent": None,
        "max_model_len": coordinator.pool.info.max_model_len,
    }


@routes.post("/tokenize")
async def tokenize(call: web.Request) -> web.Response:
    coordinator, body = call.app[COORDINATOR], await read_body(call)
    fields.check_model(body, coordinator.model)
    prompt = take_chat(body) if "messages" in body else body.pop("prompt", None)
    if prompt is None or isinstance(prompt, list):
        raise InvalidRequest("prompt", "must be text")
    adds_special_tokens = fields.take_switch(body, "add_special_tokens", default=True)
    shows_text = fields.take_switch(body, "return_token_strs")
    fields.refuse_the_rest(body)
    tokens = await coordinator.tokenize(prompt, adds_special_tokens)
    reply = {"count": len(tokens), "max_model_len": coordinator.pool.info.max_model_len, "tokens": tokens}
    texts = list(map(LogprobWriter(coordinator.model.tokenizer).name, tokens)) if shows_text else None
    return json_response(reply | {"token_strs": texts})


@routes.post("/detokenize")
async def detokenize(call: web.Request) -> web.Response:
    coordinator, body = call.app[COORDINATOR], await read_body(call)
    fields.check_model(body, coordinator.model)
    with fields.errors_renamed({"token_ids": "tokens"}):
        text = await coordinator.detokenize(
            body.get("tokens", ""), fields.take_switch(body, "skip_special_tokens")
        )
    return json_response({"prompt": text})


@routes.get("/tokenizer_info")
async def tokenizer_info(call: web.Request) -> web.Response:
    served = call.app[COORDINATOR].model
    tokenizer = served.validator.tokenizer_for("tokenizer_info")
    # A model without a template names no tokens, but it does have end tokens.
    ends = [tokenizer.decode([token], False) for token in served.validator.eos_token_ids]
    info = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": ends[0] if ends else None}
    if served.template:
        info |= {**served.template.named_tokens, "chat_template": served.template.source}
    return json_response(info)


@routes.post("/reset_prefix_cache")
async def reset_prefix_cache(call: web.Request) -> web.Response:
    call.app[COORDINATOR].pool.reset_prefix_cache()
    return json_response({"success": True})


@routes.get("/version")
async def version(call: web.Request) -> web.Response:
    return json_response({"version": __version__})


@routes.get("/health")
async def health(call: web.Request) -> web.Response:
    pool = call.app[COORDINATOR].pool
    if pool.ready:
        return web.Response()
    why = "the server is stopping" if pool.stopping else "no replica is ready"
    return json_response(describe_error(Unavailable(why)), 503)


@routes.get("/live")
async def live(call: web.Request) -> web.Response:
    return web.Response()


@routes.get("/metrics")
async def metrics(call: web.Request) -> web.Response:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=call.app[COORDINATOR].metrics.render(), headers=headers)
