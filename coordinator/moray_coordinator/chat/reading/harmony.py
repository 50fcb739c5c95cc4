"""Reads Harmony, in which a reply is a series of messages:

<|start|>assistant<|channel|>NAME to=RECIPIENT<|message|>BODY<|end|>

The prompt holds the first `<|start|>assistant`. The recipient is optional, and may precede the channel.
"""

import re
from collections.abc import Mapping
from typing import Literal

from moray_coordinator.chat.parser import Parser
from moray_coordinator.chat.parts import Kind, Parts
from moray_coordinator.chat.reading.json_calls import copy_only_arguments
from moray_coordinator.chat.reading.output import Output
from moray_coordinator.chat.reading.source import Source
from moray_coordinator.chat.tools import FUNCTIONS, Tool, offered_name

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, CALL = "<|end|>", "<|return|>", "<|call|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL)

_LONGEST_HEADER = 1024
_HEADER_STARTS = ("to=", "assistant")
_CHANNEL_NAME = re.compile(r"(?<![\w.=])(?:assistant)?(analysis|commentary|final)")
_RECIPIENT = re.compile(r"to=\s?([^\s=]+)(?![^\s])|(functions\.\S+)")
_GLUED_TO_NAME = re.compile(r"(?:commentary|analysis|json)+$")
_HEADER_WORDS = re.compile(
    r"(?:\s*assistant)?(?:\s*to=[^\s{]+)?(?:\s*(?:analysis|commentary|final))?(?:\s*to=[^\s{]+)?(?:\s*json\b)?\s*"
)


class HarmonyParser(Parser):
    def __init__(
        self,
        markers: Mapping[int, str],
        tools: Mapping[str, Tool],
        parallel: bool,
        within: Kind | None = None,
    ) -> None:
        """`within` is the kind of message that the prompt left open."""
        self.markers = markers
        self._tools, self._parallel = tools, parallel
        self._state: Kind | Literal["between", "header"] = within or "between"
        self._output = Output()
        self._header: list[str] = []
        self._arguments: Source | None = None
        self._body_is_empty = True
        self._kinds_begun: set[str] = set()

    @property
    def is_reasoning(self) -> bool:
        return self._state == "reasoning"

    def text(self, text: str, parts: Parts) -> None:
        if self._state == "between":
            text, self._header = ("".join(self._header) + text).lstrip(), []
            if text.startswith(_HEADER_STARTS):
                self._state = "header"
            elif not any(start.startswith(text) for start in _HEADER_STARTS):
                self._state = "text"  # Text with no header at all is still meant for the user.
        self._take(text)
        self._hand_over(parts)

    def marker(self, marker: str, parts: Parts) -> None:
        in_header = self._state in ("between", "header")
        if marker in (START, END, RETURN, CALL) or (marker == CHANNEL and not in_header):
            self._close(cut=False)
            in_header = marker in (START, CHANNEL)
        if in_header and marker == MESSAGE:
            self._open("".join(self._header)[:_LONGEST_HEADER])
        elif in_header:
            self._state = "header"
            self._header.append(" ")
        self._hand_over(parts)

    def end(self, parts: Parts, cut: bool) -> None:
        self._close(cut)
        self._hand_over(parts)

    def _open(self, header: str) -> None:
        self._header = []
        recipients = [to or bare for to, bare in _RECIPIENT.findall(header) if to != "assistant"]
        tool = next(filter(None, map(self._tool_for, recipients)), None)
        channels = set(_CHANNEL_NAME.findall(header)[-1:])
        if tool:
            self._state = "call"
            self._output.start(tool.name)
            self._arguments = Source(lambda source: copy_only_arguments(source, tool, self._output.write))
        elif channels == {"analysis"} or (recipients and channels != {"final"}):
            self._state = "reasoning"  # As is a call to a built-in tool, which nobody offered.
        else:
            self._state = "text"

    def _tool_for(self, recipient: str) -> Tool | None:
        for guess in (recipient, _GLUED_TO_NAME.sub("", recipient)):
            if name := offered_name(guess, self._tools):
                return None if self._tools[name].is_withheld else self._tools[name]
        # The client can tell the model that there is no such function.
        is_function = self._tools and recipient.startswith(FUNCTIONS) and recipient != FUNCTIONS
        return Tool(recipient.removeprefix(FUNCTIONS)) if is_function else None

    def _take(self, text: str) -> None:
        if self._state == "between" or self._state == "header":
            self._header.append(text)
        elif self._arguments:
            self._arguments.feed(text)
        elif text:
            if self._body_is_empty and self._state in self._kinds_begun:
                text = "\n" + text
            self._body_is_empty = False
            self._kinds_begun.add(self._state)
            self._output.add(self._state, text)

    def _close(self, cut: bool) -> None:
        if self._state in ("between", "header"):
            self._recover_body(cut)
        if self._arguments:
            self._arguments.end(cut)
            self.finished = not self._parallel and not cut
        self._state, self._header, self._arguments, self._body_is_empty = "between", [], None, True

    def _recover_body(self, cut: bool) -> None:
        """The model left out <|message|>, so what follows the header's own words is the body."""
        text = "".join(self._header)
        words = _HEADER_WORDS.match(text[:_LONGEST_HEADER])
        length = words.end() if words else 0
        if length < len(text) and (not cut or len(text) > _LONGEST_HEADER):
            self._open(text[:length])
            self._take(text[length:])

    def _hand_over(self, parts: Parts) -> None:
        self._output.move_to(parts)
        self.calls = self._output.calls
