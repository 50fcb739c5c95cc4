"""Makes token ids of a prompt. That belongs in a thread, and stops once they cannot fit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from moray_coordinator.chat.conversation import Chat, Conversation, check_chat
from moray_coordinator.chat.dialect import Dialect
from moray_coordinator.errors import ContextOverflow, InvalidRequest
from moray_coordinator.generation.request import Prompt
from moray_coordinator.text.json_values import checked_json
from moray_coordinator.text.pieces import TooManyTokens, UnbrokenText
from moray_coordinator.text.tokenizer import MAX_TOKENS, Tokenizer
from moray_worker.contract.sampling import Sampling, check_token_ids

_MAX_MESSAGES_BYTES = 2**26


def field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


@contextmanager
def _blaming(field: str, context: int | None = None) -> Iterator[None]:
    """Names the field in the tokenizer's errors. Given a `context`, too many tokens overflow that."""
    try:
        yield
    except UnicodeEncodeError:
        raise InvalidRequest(field, "must hold valid Unicode text") from None
    except (TooManyTokens, UnbrokenText) as error:
        if context and isinstance(error, TooManyTokens):
            raise ContextOverflow(field, error.count, context) from None
        raise InvalidRequest(field, str(error)) from None


@dataclass(frozen=True)
class PromptEncoder:
    vocab_size: int
    tokenizer: Tokenizer | None
    dialect: Dialect | None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # For chats that do not set them.

    def fit(self, prompt: Prompt, sampling: Sampling, context: int) -> tuple[list[int], Conversation | None]:
        """A prompt that leaves room in the context for a token."""
        room, kept = context - 1, sampling.truncate_prompt_tokens
        if kept:
            kept = min(kept, room) if kept > 0 else room
        with _blaming(field_of(prompt), None if kept else context):
            ids, conversation = self._encode(prompt, sampling.add_special_tokens, room, kept)
        if not ids:
            raise InvalidRequest(field_of(prompt), "is empty")
        return ids[-kept:] if kept else ids, conversation

    def encode(self, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        with _blaming(field_of(prompt)):
            return self._encode(prompt, add_special_tokens, MAX_TOKENS)[0]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        tokenizer = self.tokenizer_for("token_ids")
        with _blaming("token_ids"):
            return tokenizer.decode(self._checked_ids("token_ids", ids, MAX_TOKENS), skip_special_tokens)

    def tokenizer_for(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest(field, "cannot be used: the model has no tokenizer")
        return self.tokenizer

    def _encode(
        self, prompt: Prompt, add_special_tokens: bool, most: int, kept: int | None = None
    ) -> tuple[list[int], Conversation | None]:
        field, conversation, most = field_of(prompt), None, MAX_TOKENS if kept else most
        if isinstance(prompt, str):
            prompt.encode()
            prompt = self.tokenizer_for(field).encode(prompt, add_special_tokens, most, kept)
        elif isinstance(prompt, Chat):
            conversation = self._conversation(prompt)
            assert self.dialect
            prompt = self.dialect.encode(conversation, most)
        return self._checked_ids(field, prompt, most), conversation

    def _conversation(self, chat: Chat) -> Conversation:
        if self.template_arguments and isinstance(chat.chat_template_kwargs, dict):
            defaults = dict(self.template_arguments)
            if chat.reasoning_effort:  # The request's own word on thinking outweighs the server's.
                defaults.pop("enable_thinking", None)
            chat = replace(chat, chat_template_kwargs=defaults | chat.chat_template_kwargs)
        conversation = check_chat(chat)
        self.tokenizer_for("messages")
        checked_json("messages", conversation.messages, _MAX_MESSAGES_BYTES)
        if self.dialect is None:
            raise InvalidRequest("messages", "cannot be used: the model has no chat template")
        return conversation

    def _checked_ids(self, field: str, ids: Sequence[int], most: int) -> list[int]:
        if not isinstance(ids, Sequence) or isinstance(ids, str):
            raise InvalidRequest(field, "must be text or a list of token ids")
        if len(ids) > most:
            raise TooManyTokens(len(ids), most)
        ids = list(ids)
        if set(map(type, ids)) - {int}:
            raise InvalidRequest(field, "must hold token ids, which are whole numbers")
        try:
            return check_token_ids(ids, self.vocab_size)
        except ValueError as error:
            raise InvalidRequest(field, str(error)) from None
