"""The two stretches of a reply in which a call can stand: the answer, and by a slip the reasoning."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from moray_coordinator.chat.reading.calls import Syntax, read_calls
from moray_coordinator.chat.reading.output import Output
from moray_coordinator.chat.reading.source import Reading, Source
from moray_coordinator.chat.tools import Tool

_TAG_START = re.compile("<")
_TAG_OR_JSON_START = re.compile(r"[<{\[]")


@dataclass(frozen=True)
class Offer:
    """What the model may call, and how."""

    syntax: Syntax
    tools: Mapping[str, Tool]
    parallel: bool


class Answer:
    """Text, with calls in it. White space around a call belongs to the markup."""

    def __init__(self, offer: Offer, output: Output, constrained: bool) -> None:
        self.finished = False
        self.source = Source(self._read_constrained if constrained else self._read)
        self._offer, self._output = offer, output
        self._gap: list[str] = []
        self._has_text = False

    def start(self, name: str) -> None:
        self._gap = ["\n"] if self._has_text else []  # It parts this text from any that follows the call.
        self._output.start(name)

    def write(self, arguments: str) -> None:
        self._output.write(arguments)

    def _read(self, source: Source) -> Reading[None]:
        anywhere = self._offer.syntax.needs_no_tags
        self._add_text((yield from source.take_space()))
        # Any model may leave the tags out of a reply that is nothing but a call.
        self._add_text((yield from self._calls(source, takes_bare_json=True)))
        starts = _TAG_OR_JSON_START if anywhere else _TAG_START
        while not self.finished and (yield from source.copy_until(starts, self._add_text)):
            calls = self._output.calls
            text = yield from self._calls(source, anywhere)
            self._add_text(text if text or self._output.calls > calls else source.step())
        if not self._output.calls:
            self._output.add("text", "".join(self._gap))

    def _read_constrained(self, source: Source) -> Reading[None]:
        """The grammar allows either calls, or an answer in which tags are text."""
        self._output.add("text", (yield from self._calls(source, self._offer.syntax.needs_no_tags)))
        while not self.finished and (
            yield from source.copy_until(_TAG_START, lambda text: self._output.add("text", text))
        ):
            self._output.add("text", source.step())

    def _calls(self, source: Source, takes_bare_json: bool) -> Reading[str]:
        offer = self._offer
        text = yield from read_calls(source, offer.syntax, offer.tools, self, takes_bare_json, self._goes_on)
        source.forget()
        return text

    def _goes_on(self) -> bool:
        self.finished = not self._offer.parallel and not self.source.cut
        return self._offer.parallel

    def _add_text(self, text: str) -> None:
        if words := text.rstrip():
            self._output.add("text", "".join(self._gap) + words)
            self._gap, self._has_text = [], True
        if len(words) < len(text):
            self._gap.append(text[len(words) :])


class Thought:
    """Reasoning. Calls at its very end are kept aside: they count if the model says nothing after them."""

    def __init__(self, offer: Offer, output: Output) -> None:
        self.source = Source(self._read)
        self._offer, self._output = offer, output
        self._calls: list[tuple[str, list[str]]] = []
        self._calls_as_text = ""

    def start(self, name: str) -> None:
        self._calls.append((name, []))

    def write(self, arguments: str) -> None:
        self._calls[-1][1].append(arguments)

    def settle(self, calls_count: bool) -> None:
        if not calls_count:
            self._add_reasoning(self._calls_as_text)
            return
        for name, arguments in self._calls[: None if self._offer.parallel else 1]:
            self._output.start(name)
            self._output.write("".join(arguments))

    def _read(self, source: Source) -> Reading[None]:
        offer = self._offer
        while (yield from source.copy_until(_TAG_START, self._add_reasoning)):
            mark = source.mark()
            rest = yield from read_calls(source, offer.syntax, offer.tools, self, False, lambda: True)
            text = source.since(mark)
            source.forget()
            are_offered = self._calls and all(name in offer.tools for name, _ in self._calls)
            if are_offered and not rest and not (yield from source.peek()):
                self._calls_as_text = text
                return
            self._calls.clear()
            self._add_reasoning(text or source.step())

    def _add_reasoning(self, text: str) -> None:
        self._output.add("reasoning", text)
