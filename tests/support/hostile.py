"""Requests that are cheap to send and could be dear to serve. Each may cost only its own caller."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

HELLO = [{"role": "user", "content": "Hi"}]


@dataclass(frozen=True)
class Hostile:
    bodies: list[bytes]  # Sent together.
    path: str = "/v1/completions"
    hangs_up_after: float | None = None

    async def send(self, session: aiohttp.ClientSession) -> str:
        """What became of the first. Anything but an answer or a refusal is an error."""
        return (await asyncio.gather(*(self._send_one(session, body) for body in self.bodies)))[0]

    async def _send_one(self, session, body):
        async def in_pieces():
            for start in range(0, len(body), 2**18):
                yield body[start : start + 2**18]
            if self.hangs_up_after:
                patience.reschedule(asyncio.get_running_loop().time() + self.hangs_up_after)

        headers, ending = {"Content-Length": str(len(body))}, b""
        with suppress(TimeoutError if self.hangs_up_after else ()):
            async with (
                asyncio.timeout(None) as patience,
                session.post(self.path, data=in_pieces(), headers=headers) as response,
            ):
                async for data in response.content.iter_any():
                    ending = (ending + data)[-1000:]
            if b'{"error":' not in ending:
                assert response.status == 200, ending
                return "answered"
            error = json.JSONDecoder().raw_decode(ending[ending.rindex(b'{"error":') :].decode())[0]["error"]
            assert error["type"] == "invalid_request_error", error
            return f"refused: {error['message']}"
        return "hung up"


def chained_schema(length):
    link = {"type": "object", "required": ["a"]}
    steps = {f"d{at}": link | {"properties": {"a": {"$ref": f"#/$defs/d{at + 1}"}}} for at in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{length}": {"type": "null"}}}


def chained_lark(length):
    return "start: r0\n" + "".join(f"r{at}: r{at + 1}\n" for at in range(length)) + f'r{length}: "a"'


def wide_schema(width):
    return {"type": "object", "properties": {f"field{at}": {"type": "string"} for at in range(width)}}


def long_gbnf(size, mark):
    rules = (f'r{at} ::= "{mark}w{at}" | "b" r{at // 2}\n' for at in range(1, size // 32))
    return f'root ::= r{size // 32 - 1}\nr0 ::= "a"\n' + "".join(rules)


def hostile_requests(times, vocab_size):
    """Each by its name, made only when it is called. `times` multiplies what makes it dear."""

    def one(path="/v1/completions", **fields):
        body = {"prompt": "Hi", "max_tokens": 8, "temperature": 0} | fields
        return Hostile([json.dumps(body, separators=(",", ":")).encode()], path)

    def with_metadata(item):
        items = (item + b",") * (times * 16_000_000 // (len(item) + 1))
        return Hostile([b'{"prompt":"Hi","max_tokens":1,"metadata":[' + items + b"0]}"])

    def with_tool(schema, strict):
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
        chat = {"prompt": None, "messages": HELLO, "tools": [tool], "tool_choice": "required"}
        # The whole prompt is written, but the model is spared it: on CPU that would take minutes.
        return one("/v1/chat/completions", **chat, truncate_prompt_tokens=16)

    def abandoned():
        bodies = [one(guided_grammar=long_gbnf(478_000, mark)).bodies[0] for mark in range(6 * times)]
        return Hostile(bodies, hangs_up_after=0.3)

    biases, digits = dict.fromkeys(range(min(49_000, vocab_size)), 1), 10**7 * times
    counting = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    tags = ["<filename>", "<think>", "<|im_end|>"]
    tagged = {"type": "object", "properties": {tag * times: {"enum": tags} for tag in tags}}
    return {
        "chained $defs": lambda: one(guided_json=chained_schema(1000 * times)),
        "chained $defs in a tool": lambda: with_tool(chained_schema(1000 * times), False),
        "chained $defs in a strict tool": lambda: with_tool(chained_schema(1000 * times), True),
        "chained Lark rules": lambda: one(guided_grammar=chained_lark(5000 * times)),
        "digits": lambda: one(prompt="7" * digits),
        "digits in a chat": lambda: one(
            "/v1/chat/completions", prompt=None, messages=[{"role": "user", "content": "7" * digits}]
        ),
        "prompts with logit_bias": lambda: one(prompt=[[7]] * 200 * times, logit_bias=biases),
        "abandoned GBNF": abandoned,
        "ambiguous Lark": lambda: one(
            guided_grammar="start: x\nx: x x | /[a-z ]/", n=8 * times, max_tokens=64, min_tokens=64
        ),
        "wide schema": lambda: one(guided_json=wide_schema(1500 * times), n=128),
        "prompts with running usage": lambda: one(prompt=[[7]] * 4000 * times, max_tokens=4, **counting),
        "prompt_logprobs": lambda: one(prompt=[7] * 1000 * times, prompt_logprobs=20, n=30, max_tokens=1),
        "metadata of lists": lambda: with_metadata(b"[]"),
        "metadata of fractions": lambda: with_metadata(b"1.5"),
        "metadata of whole numbers": lambda: with_metadata(b"12345678"),
        "added tokens spelled": lambda: one(guided_json=tagged | {"required": [*tagged["properties"]]}),
    }
