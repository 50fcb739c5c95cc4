"""Reasoning between think tags, and then an answer.

Where the tokenizer has a token for a think tag, only that token counts. A call's tags count however they
are spelled, since what follows them shows whether they hold a call.
"""

from collections.abc import Mapping
from enum import Enum, auto

from moray_coordinator.chat.parser import Parser
from moray_coordinator.chat.parts import Parts
from moray_coordinator.chat.reading.answer import Answer, Offer, Thought
from moray_coordinator.chat.reading.output import Output

THINK, END_THINK = THINK_TAGS = "<think>", "</think>"


class State(Enum):
    MAY_REASON = auto()  # Nothing but white space has come, and reasoning may open.
    REASONING = auto()
    ANSWER = auto()


class TagParser(Parser):
    def __init__(
        self, ids: Mapping[str, int], offer: Offer, state: State, constrained: bool, drops_space: bool = False
    ) -> None:
        """`ids` are the tokenizer's added tokens. `drops_space` is for a space that only starts a word."""
        think_tags = THINK_TAGS if state != State.ANSWER else ()
        call_tags = (*offer.syntax.openers, *offer.syntax.closers) if offer.tools else ()
        self.markers = {ids[tag]: tag for tag in (*think_tags, *call_tags) if tag in ids}
        self._spelled = [tag for tag in think_tags if tag not in ids]
        self.spells_markers = bool(self._spelled) or bool(offer.tools and not offer.parallel)
        self._offer, self._constrained, self._drops_space = offer, constrained, drops_space
        self._output = Output()
        self._answer = Answer(offer, self._output, constrained) if offer.tools else None
        self._thought: Thought | None = None
        self._state = state
        self._half_tag = ""
        self._space: list[str] = []
        self._has_reasoned = self._thought_has_text = False
        if state == State.REASONING:
            self._open_thought()

    @property
    def is_reasoning(self) -> bool:
        return self._state == State.REASONING

    def text(self, text: str, parts: Parts) -> None:
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        if self._spelled and self._state != State.ANSWER:
            text = self._pass_spelled_tags(text)
        self._take(text)
        self._hand_over(parts)

    def marker(self, marker: str, parts: Parts) -> None:
        self._release_half_tag()
        self._drops_space = False
        self._pass_tag(marker)
        self._hand_over(parts)

    def end(self, parts: Parts, cut: bool) -> None:
        self._release_half_tag()
        if self._thought:
            self._thought.source.end(cut)
            self._settle_thought(calls_count=not cut)
        if self._state == State.MAY_REASON and not self._output.calls:
            self._begin_answer("")
        if self._answer:
            self._answer.source.end(cut)
        self._hand_over(parts)

    def _pass_spelled_tags(self, text: str) -> str:
        """Returns the text after the last one."""
        first, *pieces = (self._half_tag + text).split("<")
        self._half_tag = ""
        self._take(first)
        for place, piece in enumerate(pieces, start=1):
            piece = f"<{piece}"
            if self._state == State.ANSWER:
                return "<".join([piece, *pieces[place:]])
            if tag := next((tag for tag in self._spelled if piece.startswith(tag)), ""):
                self._pass_tag(tag)
            elif place == len(pieces) and any(tag.startswith(piece) for tag in self._spelled):
                self._half_tag = piece
                break
            self._take(piece.removeprefix(tag))
        return ""

    def _release_half_tag(self) -> None:
        text, self._half_tag = self._half_tag, ""
        self._take(text)

    def _pass_tag(self, tag: str) -> None:
        if self._state == State.REASONING and tag == END_THINK:
            if self._thought:
                self._thought.source.end()
            self._state = State.ANSWER if self._constrained else State.MAY_REASON
        elif self._state == State.MAY_REASON and tag == THINK:
            self._settle_thought(calls_count=False)
            self._open_thought()
        elif not self._is_repeated(tag):
            self._take(tag)

    def _is_repeated(self, tag: str) -> bool:
        """Models now and then write again the tag that the prompt, or they themselves, just wrote."""
        if self._state == State.REASONING:
            return tag == THINK and not self._thought_has_text
        return self._state == State.MAY_REASON and tag == END_THINK and not self._constrained

    def _open_thought(self) -> None:
        self._state, self._space = State.REASONING, []
        self._has_reasoned, self._thought_has_text = True, False
        if self._offer.tools and not self._constrained:
            self._thought = Thought(self._offer, self._output)

    def _settle_thought(self, calls_count: bool) -> None:
        if self._thought:
            self._thought.settle(calls_count)
            self._thought = None

    def _take(self, text: str) -> None:
        if not text:
            return
        if self._state == State.ANSWER:
            if self._answer:
                self._answer.source.feed(text)
            else:
                self._output.add("text", text)
        elif self._state == State.REASONING:
            self._thought_has_text = self._thought_has_text or not text.isspace()
            if self._thought:
                self._thought.source.feed(text)
            else:
                self._output.add("reasoning", text)
        elif text.isspace():
            self._space.append(text)
        else:
            self._settle_thought(calls_count=False)
            self._begin_answer(text)

    def _begin_answer(self, text: str) -> None:
        self._state, text = State.ANSWER, "".join(self._space) + text
        self._take(text.lstrip("\n") if self._has_reasoned else text)

    def _hand_over(self, parts: Parts) -> None:
        self._output.move_to(parts)
        self.calls, self.finished = self._output.calls, bool(self._answer and self._answer.finished)
