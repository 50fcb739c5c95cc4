"""Builds a response object from a reply's chunks, and the events that tell a stream's reader of it."""

from typing import Any

from moray_coordinator.chat.parts import Part
from moray_coordinator.frontends.openai.responses.custom_input import CustomInput
from moray_coordinator.frontends.openai.responses.items import Item, packed_reasoning
from moray_coordinator.frontends.openai.responses.tools import Toolbox
from moray_coordinator.generation.reply import Usage
from moray_coordinator.generation.request import Chunk

# By item type: the prefix of its id, and the name of its text in parts and events.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}
_CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}


def response_id_of(item_id: str) -> str:
    """An item's id is its prefix, its response's own part, and its place."""
    return f"resp_{item_id.partition('_')[2].partition('_')[0]}"


class ResponseBuilder:
    def __init__(self, heading: dict[str, Any], toolbox: Toolbox, packs_reasoning: bool) -> None:
        self._toolbox, self._packs_reasoning = toolbox, packs_reasoning
        self._custom_input: CustomInput | None = None
        self._response: dict[str, Any] = heading | {
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
        }
        self._done: list[Item] = []
        self._open: Item | None = None
        self._pieces: list[str] = []
        self._events: list[dict[str, Any]] = []
        self._event_count = 0
        self._emit("created", response=self.response())
        self._emit("in_progress", response=self.response())

    def response(self) -> dict[str, Any]:
        return self._response | {"output": list(self._done)}

    def take_events(self) -> list[dict[str, Any]]:
        events, self._events = self._events, []
        return events

    def add(self, chunk: Chunk, usage: Usage) -> None:
        for part in chunk.parts:
            kind = "message" if part.kind == "text" else part.kind
            if part.id:
                self._begin_call(part)
            elif kind != "call" and not (self._open and self._open["type"] == kind):
                self._begin(kind)
            self._extend(self._custom_input.feed(part.text) if self._custom_input else part.text)
        if chunk.finish_reason:
            self._finish(usage, cut_short=chunk.finish_reason == "length")

    def fail(self, message: str) -> None:
        self._close("incomplete")
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": message}}
        self._emit("failed", response=self.response())

    def _finish(self, usage: Usage, cut_short: bool) -> None:
        status = "incomplete" if cut_short else "completed"
        self._close(status)
        if all(item["type"] == "reasoning" for item in self._done):
            self._begin("message")  # Clients look for one, and some retry until they get it.
            self._close(status)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        self._emit(status, response=self.response())

    def _begin_call(self, part: Part) -> None:
        callee = self._toolbox.callee(part.name)
        call = {"call_id": part.id, "name": callee.name}
        call |= {"namespace": callee.namespace} if callee.namespace else {}
        self._begin("custom_tool_call" if callee.is_custom else "function_call", **call)
        self._custom_input = CustomInput() if callee.is_custom else None

    def _begin(self, kind: str, **call: str) -> None:
        self._close("completed")
        empty: dict[str, Item] = {
            "reasoning": {"summary": [], "content": []},
            "message": {"role": "assistant", "content": []},
            "function_call": {**call, "arguments": ""},
            "custom_tool_call": {**call, "input": ""},
        }
        item_id = f"{_KINDS[kind][0]}_{self._response['id'].removeprefix('resp_')}_{len(self._done)}"
        self._open = {"id": item_id, "type": kind, "status": "in_progress"} | empty[kind]
        self._emit("output_item.added", output_index=len(self._done), item=self._open)
        if not call:
            self._emit_within("content_part.added", part=_part(kind, ""))

    def _extend(self, text: str) -> None:
        if text and self._open:
            self._pieces.append(text)
            self._emit_within(f"{_KINDS[self._open['type']][1]}.delta", delta=text)

    def _close(self, status: str) -> None:
        if self._open is None:
            return
        if self._custom_input:
            self._extend(self._custom_input.end())
        kind, text = self._open["type"], "".join(self._pieces)
        if key := _CALL_TEXTS.get(kind):
            self._emit_within(f"{_KINDS[kind][1]}.done", name=self._open["name"], **{key: text})
            item = self._open | {"status": status, key: text}
        else:
            self._emit_within(f"{_KINDS[kind][1]}.done", text=text)
            self._emit_within("content_part.done", part=_part(kind, text))
            item = self._open | {"status": status, "content": [_part(kind, text)]}
        if kind == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = packed_reasoning(text)
        self._emit("output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)
        self._open, self._pieces, self._custom_input = None, [], None

    def _emit_within(self, name: str, /, **fields: Any) -> None:
        assert self._open
        if self._open["type"] not in _CALL_TEXTS:
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        self._emit(name, item_id=self._open["id"], output_index=len(self._done), **fields)

    def _emit(self, name: str, /, **fields: Any) -> None:
        self._events.append({"type": f"response.{name}", "sequence_number": self._event_count, **fields})
        self._event_count += 1


def _part(kind: str, text: str) -> Item:
    part: Item = {"type": _KINDS[kind][1], "text": text}
    return part | {"annotations": []} if kind == "message" else part
