"""POST /v1/chat/completions."""

from aiohttp import web

from moray_coordinator.frontends.openai.completions import answer
from moray_coordinator.frontends.openai.wire import read_body
from moray_coordinator.requests import Chat

routes = web.RouteTableDef()


@routes.post("/v1/chat/completions")
async def chat(call: web.Request) -> web.StreamResponse:
    body = await read_body(call)
    kind, part = ("chat.completion.chunk", "delta") if body.get("stream") else ("chat.completion", "message")
    prompt = Chat(body.get("messages", []))
    return await answer(call, body, prompt, kind, lambda text: {part: {"role": "assistant", "content": text}})
