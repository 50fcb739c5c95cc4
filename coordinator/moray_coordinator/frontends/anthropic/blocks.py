"""Anthropic's messages of content blocks, and the chat messages that they come to."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field

from moray_coordinator.errors import InvalidRequest
from moray_coordinator.frontends.http.body import Object

# Claude Code opens its system prompt with such a line, which changes with each request. It is not for the
# model, and would keep all that follows it out of the prefix cache.
_HEADER_LINE = re.compile(r"^x-anthropic-[\w-]{1,64}:.*\n*", re.MULTILINE)

_Block = TypeVar("_Block")


def _as_blocks(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


Blocks = Annotated[
    list[Annotated[_Block, Field(discriminator="type")]],
    Field(fail_fast=True),
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[dict[str, Any]]),
]


class Text(Object):
    type: Literal["text"]
    text: str


class PlainSource(Object):
    type: Literal["text"]
    data: str


class Document(Object):
    type: Literal["document"]
    source: PlainSource
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class ToolReference(Object):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class Thinking(Object):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""  # Only Anthropic can read one that is redacted.


class ToolUse(Object):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field(default_factory=dict)


class ToolResult(Object):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Blocks[Text | Document | ToolReference] = Field(default_factory=list)
    is_error: bool = False


class Turn(Object):
    role: Literal["user", "assistant", "system"]
    content: Blocks[Text | Document | Thinking | ToolUse | ToolResult]


_ONLY_FROM = {Thinking: "assistant", ToolUse: "assistant", ToolResult: "user"}


def chat_messages(system: Sequence[Text], turns: Sequence[Turn]) -> Iterator[dict[str, Any]]:
    """As in Anthropic's API, neighbours with one role are one turn. A late system message stays late."""
    yield from _instructions(system)
    for role, group in groupby(turns, lambda turn: turn.role):
        blocks = [block for turn in group for block in turn.content]
        if stray := [block for block in blocks if _ONLY_FROM.get(type(block), role) != role]:
            raise InvalidRequest("messages", f"cannot hold a {stray[0].type} block with the role {role}")
        texts = [block for block in blocks if isinstance(block, Text | Document)]
        if role == "system":
            yield from _instructions(texts)
        elif role == "assistant":
            yield {
                "role": role,
                "content": "".join(block.text for block in texts),
                "reasoning": "".join(block.thinking for block in blocks if isinstance(block, Thinking)),
                "tool_calls": [_call(block) for block in blocks if isinstance(block, ToolUse)],
            }
        else:
            results = [_result(block) for block in blocks if isinstance(block, ToolResult)]
            yield from results
            if texts or not results:
                yield {"role": role, "content": "\n".join(block.text for block in texts)}


def _instructions(blocks: Sequence[Text | Document]) -> Iterator[dict[str, Any]]:
    texts = (_HEADER_LINE.sub("", each.text) if "x-anthropic-" in each.text else each.text for each in blocks)
    if text := "\n".join(filter(None, texts)):
        yield {"role": "system", "content": text}


def _call(block: ToolUse) -> dict[str, Any]:
    # As text, since a model can write an escape for half of a surrogate pair, and that must come back too.
    arguments = json.dumps(block.input, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return {"id": block.id, "function": {"name": block.name, "arguments": arguments}}


def _result(block: ToolResult) -> dict[str, Any]:
    text = "\n".join(each.text for each in block.content)
    # No chat format has a place for the flag.
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": "Error: " * block.is_error + text}
