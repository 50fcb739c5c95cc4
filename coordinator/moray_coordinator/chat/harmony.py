"""Harmony, gpt-oss's format. A reply is a series of messages:

<|start|>assistant<|channel|>NAME to=RECIPIENT<|message|>BODY<|end|>

The prompt holds the first `<|start|>assistant`. The recipient is optional, and may precede the channel.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from moray_coordinator.chat.conversation import Conversation, Message
from moray_coordinator.chat.parser import Parser
from moray_coordinator.chat.parts import Parts
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.text.grammar import GrammarBuilder

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, CALL = "<|end|>", "<|return|>", "<|call|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL)

_LONGEST_HEADER = 1024
_FUNCTIONS = "functions."


class HarmonyParser(Parser):
    def __init__(self, markers: Mapping[int, str], conversation: Conversation) -> None:
        self.markers = markers
        self._conversation = conversation
        self._state: Literal["between", "header", "reasoning", "answer", "call"] = "between"
        if conversation.continue_final_message:
            self._state = "answer"
        self._header = ""
        self._body_is_empty = True
        self._parts_begun: set[str] = set()

    @property
    def is_reasoning(self) -> bool:
        return self._state == "reasoning"

    def text(self, text: str, parts: Parts) -> None:
        if self._state == "between":
            text, self._header = (self._header + text).lstrip(), ""
            if "to=".startswith(text):
                self._header = text
                return
            # Text with no header at all is still meant for the user.
            self._state = "header" if text.startswith("to=") else "answer"
        if self._state == "header":
            self._header = (self._header + text)[:_LONGEST_HEADER]
        elif text:
            self._add_to_body(text, parts)

    def marker(self, marker: str, parts: Parts) -> None:
        in_header = self._state in ("between", "header")
        if marker in (START, END, RETURN, CALL) or (marker == CHANNEL and not in_header):
            self.end(parts)
            in_header = marker in (START, CHANNEL)
        if in_header and marker == MESSAGE:
            self._open_body(parts)
        elif in_header:
            self._state = "header"
            self.text(f" {marker} ", parts)

    def end(self, parts: Parts) -> None:
        if self._state == "call":
            if self._body_is_empty:
                self._add_to_body("{}", parts)
            self.finished = not self._conversation.parallel_calls
        self._state, self._header, self._body_is_empty = "between", "", True

    def _open_body(self, parts: Parts) -> None:
        header, self._header = self._header, ""
        recipient = match[1] if (match := re.search(r"to=(\S+)", header)) else "assistant"
        channel = header.partition(CHANNEL)[2].lstrip()
        if recipient.startswith(_FUNCTIONS) and recipient != _FUNCTIONS and self._conversation.tools:
            self._state = "call"
            self._start_call(recipient.removeprefix(_FUNCTIONS), "", parts)
        elif recipient != "assistant" or channel.startswith("analysis"):
            self._state = "reasoning"  # As is a call to a tool that the client did not offer.
        else:
            self._state = "answer"

    def _add_to_body(self, text: str, parts: Parts) -> None:
        if self._body_is_empty and self._state != "call":
            text = "\n" + text if self._state in self._parts_begun else text
            self._parts_begun.add(self._state)
        self._body_is_empty = False
        if self._state == "reasoning":
            parts.add("reasoning", text)
        elif self._state == "answer":
            parts.add("text", text)
        else:
            self._add_arguments(text, parts)


class Harmony:
    name = "harmony"

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids = ids
        self._markers = {token: marker for marker, token in ids.items()}

    def template_inputs(self, conversation: Conversation) -> tuple[list[Message], dict[str, Any]]:
        effort = conversation.reasoning_effort
        if effort not in (None, "low", "medium", "high"):
            raise InvalidRequest("reasoning_effort", "must be low, medium or high for this model")
        return _one_call_a_message(_instructions_first(conversation.messages)), {}

    def parser(self, conversation: Conversation, prompt: Sequence[int], constrained: bool) -> Parser:
        return HarmonyParser(self._markers, conversation)

    def frame(
        self, builder: GrammarBuilder, answer: str | None, conversation: Conversation, prompt: Sequence[int]
    ) -> str:
        start, channel, constrain, message, end = (f"<[{self._ids[each]}]>" for each in MARKERS[:5])
        endings = [f'"final" {message} {answer}'] if answer else []
        for tool in conversation.callable_tools:
            header = builder.literal(f"commentary to={_FUNCTIONS}{tool['name']} ")
            endings.append(f'{header} {constrain} "json" {message} {builder.arguments(tool)}')
        thought = f'"analysis" {message} {builder.ANY_TEXT} {end} {start} "assistant" {channel}'
        return f"{channel} ({thought})? ({' | '.join(endings)})"


def _instructions_first(messages: list[Message]) -> list[Message]:
    """The template reads one system or developer message, at the start, and would drop any others."""
    instructions = [each["content"] for each in messages if each["role"] in ("system", "developer")]
    others = [each for each in messages if each["role"] not in ("system", "developer")]
    return [{"role": "system", "content": "\n\n".join(instructions)}, *others] if instructions else others


def _one_call_a_message(messages: list[Message]) -> list[Message]:
    """The template reads one call from a message, and gives a result the name of the latest call."""
    arranged: list[Message] = []
    unanswered: dict[object, dict[str, Any]] = {}
    thinking: Message = {}  # It goes with the first call that is placed.

    def place(key: object) -> None:
        arranged.append({"role": "assistant", "tool_calls": [unanswered.pop(key)], **thinking})
        thinking.clear()

    for message in messages:
        if message["role"] == "tool" and unanswered:
            call_id = message.get("tool_call_id")
            place(call_id if call_id in unanswered else next(iter(unanswered)))
        else:
            for key in list(unanswered):
                place(key)
        for index, call in enumerate(message.get("tool_calls", ())):
            unanswered[call["id"] if call["id"] and call["id"] not in unanswered else index] = call
        if "tool_calls" not in message:
            arranged.append(message)
        elif text := "\n".join(filter(None, (message.get("reasoning"), message["content"]))):
            thinking["thinking"] = text
    for key in list(unanswered):
        place(key)
    return arranged
