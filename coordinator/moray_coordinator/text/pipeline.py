"""Turns a reply's tokens into text as they come. The result does not depend on how they are grouped."""

import codecs
from collections.abc import Sequence, Set

from moray_coordinator.requests import Chunk, FinishReason


class StopMatcher:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if self._initials.isdisjoint(text):
            return text
        # Read a character at a time, the stop that ends first is the one that is seen.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)[1]]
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
    def __init__(
        self, token_bytes: Sequence[bytes] | None, stops: Sequence[str], stop_token_ids: Set[int]
    ) -> None:
        """Without `token_bytes` the reply has no text."""
        self._token_bytes = token_bytes
        self._stop_token_ids = stop_token_ids
        self._has_stops = bool(stops)
        self._matcher = StopMatcher(stops)
        self._unfinished_character = b""

    def feed(self, tokens: list[int], ending: FinishReason | None = None) -> Chunk:
        """`ending` says that these are the last tokens. Tokens after a stop are dropped."""
        if self._has_stops or not self._stop_token_ids.isdisjoint(tokens):
            chunk = self._feed_until_stop(tokens)
        else:
            chunk = Chunk(self._decode(tokens), tokens)
        chunk.finish_reason = chunk.finish_reason or ending
        if chunk.finish_reason and not self._matcher.stopped:
            chunk.text += self._matcher.feed(self._decode([], final=True)) + self._matcher.flush()
        if self._matcher.stopped:
            chunk.finish_reason = "stop"
        return chunk

    def _feed_until_stop(self, tokens: list[int]) -> Chunk:
        pieces = []
        for count, token in enumerate(tokens, start=1):
            is_stop_token = token in self._stop_token_ids
            if not is_stop_token:
                pieces.append(self._matcher.feed(self._decode([token])))
            if is_stop_token or self._matcher.stopped:
                return Chunk("".join(pieces), tokens[:count], finish_reason="stop")
        return Chunk("".join(pieces), tokens)

    def _decode(self, tokens: list[int], final: bool = False) -> str:
        if self._token_bytes is None:
            return ""
        data = self._unfinished_character + b"".join(map(self._token_bytes.__getitem__, tokens))
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._unfinished_character = data[used:]
        return text
