"""Reasoning between <think> tags, and calls between <tool_call> tags.

A tag that the tokenizer has a token for counts only as that token. Any other is looked for in the text.
A tag that does not belong where it stands is text.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

from moray_coordinator.chat.conversation import Conversation, Message
from moray_coordinator.chat.parser import Parser
from moray_coordinator.chat.parts import Parts
from moray_coordinator.chat.tagged_calls import read_call
from moray_coordinator.text.grammar import GrammarBuilder

THINK, END_THINK, CALL, END_CALL = TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"

_PROMPT_TAIL_TOKENS = 16


class State(Enum):
    MAY_REASON = auto()  # Nothing has come yet, and reasoning may open.
    REASONING = auto()
    MAY_CALL = auto()  # Under a grammar: either calls follow, or an answer in which tags are text.
    ANSWER = auto()
    CALL = auto()


class TagParser(Parser):
    def __init__(
        self, ids: Mapping[str, int], conversation: Conversation, state: State, constrained: bool
    ) -> None:
        tags = [THINK, END_THINK] if state != State.ANSWER else []
        tags += [CALL, END_CALL] if conversation.tools else []
        self.markers = {ids[tag]: tag for tag in tags if tag in ids}
        self._spelled = {tag for tag in tags if tag not in ids}
        self.spells_markers = bool(self._spelled)
        self._conversation = conversation
        self._constrained = constrained
        self._reads_calls = bool(conversation.tools)
        self._state = state
        self._held = ""  # What may be the start of a tag.
        self._gap = ""  # White space that a call would swallow.
        self._skips_newlines = False
        self._call: list[str] = []
        if state == State.ANSWER:
            self._begin_answer()

    @property
    def is_reasoning(self) -> bool:
        return self._state == State.REASONING

    def text(self, text: str, parts: Parts) -> None:
        text, self._held = self._held + text, ""
        while text and not self.finished:
            tag = self._awaited_tag()
            spelled = tag in self._spelled
            if self._state in (State.MAY_REASON, State.MAY_CALL):
                opening = text.lstrip()
                if spelled and opening.startswith(tag):
                    self._held = text[: -len(opening)]
                    self._pass_tag(parts)
                    text = opening.removeprefix(tag)
                elif not opening or (spelled and tag.startswith(opening)):
                    self._held = text
                    return
                else:
                    self._stop_awaiting()
            elif spelled and tag in text:
                before, _, text = text.partition(tag)
                self._take(before, parts)
                self._pass_tag(parts)
            else:
                start = text.rfind("<", -len(tag)) if spelled else -1
                if start >= 0 and tag.startswith(text[start:]):
                    text, self._held = text[:start], text[start:]
                self._take(text, parts)
                return

    def marker(self, marker: str, parts: Parts) -> None:
        if self._state == State.MAY_REASON and marker == CALL:
            self._stop_awaiting()
            self.text("", parts)
        if marker != self._awaited_tag():
            self.text(marker, parts)
            return
        self._pass_tag(parts)

    def end(self, parts: Parts) -> None:
        held, self._held = self._held, ""
        self._take(held, parts)
        if self._state == State.CALL:
            self._close_call("", parts)
        if not self.calls:
            parts.add("text", self._gap)

    def _awaited_tag(self) -> str:
        match self._state:
            case State.MAY_REASON:
                return THINK
            case State.REASONING:
                return END_THINK
            case State.CALL:
                return END_CALL
        return CALL if self._reads_calls else ""

    def _pass_tag(self, parts: Parts) -> None:
        white_space, self._held = self._held, ""
        match self._state:
            case State.MAY_REASON:
                self._state = State.REASONING
            case State.REASONING:
                self._skips_newlines = not self._constrained
                self._begin_answer()
            case State.CALL:
                self._close_call(END_CALL, parts)
            case _:
                self._state, self._gap = State.CALL, self._gap + white_space

    def _stop_awaiting(self) -> None:
        if self._state == State.MAY_REASON:
            self._begin_answer()
        else:
            self._state, self._reads_calls = State.ANSWER, False

    def _begin_answer(self) -> None:
        self._state = State.MAY_CALL if self._constrained and self._reads_calls else State.ANSWER

    def _take(self, text: str, parts: Parts) -> None:
        if self._state == State.REASONING:
            parts.add("reasoning", text)
        elif self._state == State.CALL:
            self._call.append(text)
        else:
            if self._skips_newlines:
                text = text.lstrip("\n")
                self._skips_newlines = not text
            words = text.rstrip() if self._reads_calls else text
            if words:
                parts.add("text", self._gap + words)
                self._gap = ""
            self._gap += text[len(words) :]

    def _close_call(self, closing_tag: str, parts: Parts) -> None:
        body, self._call, self._state = "".join(self._call), [], State.ANSWER
        if call := read_call(body, self._conversation.tools):
            self._start_call(*call, parts)
            self._gap = ""
            self.finished = not self._conversation.parallel_calls
        else:
            self._take(CALL + body + closing_tag, parts)  # So that nothing the model wrote is lost.


class Tags:
    def __init__(self, ids: Mapping[str, int], token_bytes: Sequence[bytes], reasons: bool) -> None:
        """`ids` has the tags that are single tokens. `token_bytes` spells special tokens too."""
        self.name = "think and tool tags" if reasons else "tool tags"
        self._ids = ids
        self._token_bytes = token_bytes
        self._reasons = reasons

    def template_inputs(self, conversation: Conversation) -> tuple[list[Message], dict[str, Any]]:
        switches = {"enable_thinking": False} if conversation.reasoning_effort == "none" else {}
        return conversation.messages, switches

    def parser(self, conversation: Conversation, prompt: Sequence[int], constrained: bool) -> Parser | None:
        state = self._first_state(conversation, prompt)
        if state == State.ANSWER and not conversation.tools:
            return None
        return TagParser(self._ids, conversation, state, constrained)

    def frame(
        self, builder: GrammarBuilder, answer: str | None, conversation: Conversation, prompt: Sequence[int]
    ) -> str:
        endings = [answer] if answer else []
        if conversation.callable_tools:
            # JSON even for a model that prefers parameter tags, since only JSON can be held to a schema.
            bodies = [
                builder.literal(f'\n{{"name": "{tool["name"]}", "arguments": ')
                + f" {builder.arguments(tool)}"
                for tool in conversation.callable_tools
            ]
            call = builder.rule(f'{self._tag(CALL)} ({" | ".join(bodies)}) "}}\\n" {self._tag(END_CALL)}')
            endings.append(f'{call} ("\\n" {call})*' if conversation.parallel_calls else call)
        if END_THINK in self._ids:
            thought = f"{builder.ANY_TEXT} {self._tag(END_THINK)}"
        else:
            thought = builder.rule(f"{builder.ANY_TEXT} {self._tag(END_THINK)}", shortest=True)
        openings = {State.MAY_REASON: f"({self._tag(THINK)} {thought})?", State.REASONING: thought}
        return f"{openings.get(self._first_state(conversation, prompt), '')} ({' | '.join(endings)})"

    def _tag(self, tag: str) -> str:
        return f"<[{self._ids[tag]}]>" if tag in self._ids else GrammarBuilder.literal(tag)

    def _first_state(self, conversation: Conversation, prompt: Sequence[int]) -> State:
        if not self._reasons:
            return State.ANSWER
        tail = b"".join(self._token_bytes[token] for token in prompt[-_PROMPT_TAIL_TOKENS:]).rstrip()
        if tail.endswith(THINK.encode()):
            return State.REASONING
        answers = conversation.continue_final_message or tail.endswith(END_THINK.encode())
        return State.ANSWER if answers else State.MAY_REASON
