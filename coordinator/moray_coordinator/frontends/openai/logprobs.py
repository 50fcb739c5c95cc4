"""Log-probabilities, in the layouts of OpenAI's routes and of vLLM's `prompt_logprobs`."""

from collections.abc import Iterator, Sequence
from typing import Any

from moray_coordinator.text.tokenizer import Tokenizer
from moray_worker.contract.request import Logprobs

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None, names_are_ids: bool = False) -> None:
        self._bytes = tokenizer.spelled_bytes if tokenizer else None
        self._names_are_ids = names_are_ids

    def name(self, token: int) -> str:
        if self._bytes is None or self._names_are_ids:
            return f"token_id:{token}"
        try:
            return self._bytes[token].decode()
        except UnicodeDecodeError:  # Parts of characters would otherwise all share one name.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes[token])

    def for_chat(self, tokens: Sequence[int], entries: Sequence[Logprobs]) -> Iterator[dict[str, Any]]:
        return (
            self._described(token, own) | {"top_logprobs": list(map(self._described, top_tokens, top))}
            for token, (own, top_tokens, top) in zip(tokens, entries, strict=True)
        )

    def for_completions(
        self, tokens: Sequence[int], entries: Sequence[Logprobs | None], offsets: list[int]
    ) -> dict[str, Any]:
        return {
            "tokens": map(self.name, tokens),
            "token_logprobs": (entry and _finite(entry.logprob) for entry in entries),
            "top_logprobs": map(self._by_name, tokens, entries),
            "text_offset": offsets,
        }

    def for_prompt(
        self, prompt: Sequence[int], entries: Sequence[Logprobs]
    ) -> Iterator[dict[int, Any] | None]:
        yield None
        for token, (own, top_tokens, top) in zip(prompt[1:], entries, strict=True):
            ranks = {each: rank for rank, each in enumerate(top_tokens, start=1)}
            yield {
                each: {"logprob": _finite(value), "rank": ranks.get(each), "decoded_token": self.name(each)}
                for each, value in ({token: own} | dict(zip(top_tokens, top, strict=True))).items()
            }

    def _by_name(self, token: int, entry: Logprobs | None) -> dict[str, float] | None:
        if entry is None:
            return None
        by_name: dict[str, float] = {}
        for each, logprob in (
            *zip(entry.top_tokens, entry.top_logprobs, strict=True),
            (token, entry.logprob),
        ):
            by_name.setdefault(self.name(each), _finite(logprob))  # Of two with one name, the likelier stays.
        return by_name

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        data = list(self._bytes[token]) if self._bytes else None
        return {"token": self.name(token), "logprob": _finite(logprob), "bytes": data}


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
