"""Compiles grammars against the model's tokenizer."""

from collections.abc import Sequence
from typing import Any

import structlog

log = structlog.get_logger()


class GrammarError(Exception):
    """The message is shown to the client."""


class Grammars:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._tokenizer: Any = None
        self._why_unusable = "the replica has no tokenizer"

    def load_tokenizer(self, definition: str, eos_token_ids: Sequence[int]) -> None:
        """This holds the GIL for up to seconds, so it belongs before the first request."""
        try:
            from llguidance import LLTokenizer

            self._tokenizer = LLTokenizer(definition, n_vocab=self._vocab_size, eos_token=list(eos_token_ids))
        except (ImportError, ValueError) as error:
            self._why_unusable = f"structured output is not available: {error}"
            log.warning("structured output is not available", cause=str(error))

    def compile(self, grammar: str, generated: Sequence[int] = ()) -> Any:
        """An llguidance matcher that has read `generated`. Other threads run meanwhile."""
        if self._tokenizer is None:
            raise GrammarError(self._why_unusable)
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.consume_tokens(list(generated))
        matcher.compute_bitmask()  # The first mask builds tables, and is by far the slowest.
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise GrammarError(f"its grammar cannot be used: {cause:.300}")
        return matcher
