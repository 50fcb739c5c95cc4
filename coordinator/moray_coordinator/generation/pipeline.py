"""Turns a reply's tokens into text as they come. The result does not depend on how they are grouped."""

import codecs
from collections.abc import Sequence, Set

from moray_coordinator.chat.parser import Parser
from moray_coordinator.chat.parts import Parts
from moray_coordinator.generation.request import Chunk
from moray_coordinator.replicas.generation import FinishReason
from moray_worker.contract.sampling import Sampling


class StopMatcher:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._initials = {stop[0] for stop in stops}
        self._held = ""

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if self._initials.isdisjoint(text):
            return text
        # Read a character at a time, the stop that ends first is the one that is seen.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.matched = text[start:end]
            return text[: end if self._keeps_stop else start]
        longest = max(map(len, self._stops))
        for start in range(max(0, len(text) - longest), len(text)):
            if text[start] in self._initials and any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class OutputPipeline:
    """Bytes become characters, a parser sorts them, and stop strings then act on the answer alone."""

    def __init__(
        self,
        token_bytes: Sequence[bytes] | None,
        sampling: Sampling,
        stop_token_ids: Set[int],
        parser: Parser | None = None,
    ) -> None:
        """Without `token_bytes` the reply has no text."""
        self.reasoning_tokens = 0
        self.is_out_of_thought = False  # It reads no more until `expect_closing`.
        budget = sampling.thinking_token_budget
        self._thinking_budget = budget if parser and budget != -1 else None
        self._closing_tokens = 0
        self._token_bytes = token_bytes
        self._stop_token_ids = stop_token_ids
        self._parser = parser
        self._markers = parser.markers if parser else {}
        self._unusual_tokens = frozenset(stop_token_ids).union(self._markers)
        self._goes_token_by_token = bool(sampling.stop or (parser and parser.spells_markers))
        self._goes_token_by_token |= self._thinking_budget is not None
        self._keeps_stop = sampling.include_stop_str_in_output
        self._matcher = StopMatcher(sampling.stop, self._keeps_stop)
        self._unstoppable_tokens = sampling.min_tokens
        self._unfinished_character = b""
        self._has_called = False

    @property
    def has_thinking_budget(self) -> bool:
        return self._thinking_budget is not None

    def feed(self, tokens: list[int], ending: FinishReason | None = None) -> Chunk:
        """`ending` says that these are the last tokens. Tokens after a stop are dropped."""
        chunk = Chunk(Parts(), tokens)
        if self._goes_token_by_token or not self._unusual_tokens.isdisjoint(tokens):
            self._feed_until_stop(chunk)
        else:
            self._read(tokens, chunk.parts)
        if not self.is_out_of_thought:
            chunk.finish_reason = chunk.finish_reason or ending
        if chunk.finish_reason:
            self._end(chunk)
        if self._parser and self._parser.calls:
            self._has_called = self._has_called or bool(chunk.parts.calls)
            if chunk.finish_reason == "stop" and self._has_called:
                chunk.finish_reason = "tool_calls"
        return chunk

    def expect_closing(self, tokens: int) -> None:
        self.is_out_of_thought, self._closing_tokens = False, tokens

    def _has_spent_budget(self) -> bool:
        if self._thinking_budget is None or self.reasoning_tokens < self._thinking_budget:
            return False
        self._closing_tokens -= 1
        is_open = self._parser is not None and self._parser.is_reasoning
        return is_open and self._closing_tokens < 0 and not self._unfinished_character

    def _feed_until_stop(self, chunk: Chunk) -> None:
        for count, token in enumerate(chunk.token_ids, start=1):
            if self._has_spent_budget():
                chunk.token_ids, self.is_out_of_thought = chunk.token_ids[: count - 1], True
                return
            new, is_stop_token = Parts(), token in self._stop_token_ids
            if self._parser and token in self._markers:
                self._read([], new, final=True)
                self._parser.marker(self._markers[token], new)
            elif not is_stop_token or self._keeps_stop:
                self._read([token], new)
            self._unstoppable_tokens -= 1
            self._pass_on(new, chunk.parts)
            if is_stop_token or self._matcher.matched or (self._parser and self._parser.finished):
                chunk.token_ids = chunk.token_ids[:count]
                chunk.finish_reason, chunk.stop_reason = "stop", token if is_stop_token else None
                return

    def _end(self, chunk: Chunk) -> None:
        if not self._matcher.matched:
            rest = Parts()
            self._read([], rest, final=True)
            if self._parser:
                self._parser.end(rest, cut=chunk.finish_reason != "stop")
            self._pass_on(rest, chunk.parts)
            chunk.parts.add("text", self._matcher.flush())
        if self._matcher.matched:
            chunk.finish_reason, chunk.stop_reason = "stop", self._matcher.matched

    def _pass_on(self, new: Parts, parts: Parts) -> None:
        """Up to the first stop string, which cannot span reasoning or a call."""
        for part in new:
            if part.kind == "text":
                parts.add(
                    "text", self._matcher.feed(part.text) if self._unstoppable_tokens < 0 else part.text
                )
                if self._matcher.matched:
                    return
                continue
            parts.add("text", self._matcher.flush())
            if part.id:
                parts.append(part)
            else:
                parts.add(part.kind, part.text, part.index)

    def _read(self, tokens: list[int], parts: Parts, final: bool = False) -> None:
        if self._token_bytes is None:
            return
        data = self._unfinished_character + b"".join(map(self._token_bytes.__getitem__, tokens))
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._unfinished_character = data[used:]
        if self._parser is None:
            parts.add("text", text)
            return
        if self._parser.is_reasoning:
            self.reasoning_tokens += len(tokens)
        self._parser.text(text, parts)
