"""Every format but Harmony: reasoning in think tags if the model has any, then an answer or calls."""

from collections.abc import Callable, Sequence
from functools import partial

from moray_coordinator.chat.conversation import Conversation
from moray_coordinator.chat.formats.call_format import Arguments, CallFormat
from moray_coordinator.chat.parser import Parser, ThoughtEnd
from moray_coordinator.chat.reading.answer import Offer
from moray_coordinator.chat.reading.tags import END_THINK, THINK, THINK_TAGS, State, TagParser
from moray_coordinator.text.grammar import GrammarBuilder
from moray_coordinator.text.tokenizer import Tokenizer

_PROMPT_TAIL_TOKENS = 16


class ThinkTags:
    # Llama ends a call with the second, which its template writes only for built-in tools.
    end_markers = ("<|eot_id|>", "<|eom_id|>")

    def __init__(self, tokenizer: Tokenizer, call_format: CallFormat, reasons: bool) -> None:
        self.name = f"think tags and {call_format.name}" if reasons else call_format.name
        self._tokenizer = tokenizer
        self._ids = tokenizer.added_token_ids
        self._format = call_format
        self._reasons = reasons
        openings = [[self._ids[THINK]]] if THINK in self._ids else []
        self.thought_end = ThoughtEnd(tokenizer.encode(END_THINK, False), openings)
        self._drops_space = _drops_first_space(tokenizer)

    def parser_maker(
        self, conversation: Conversation, prompt: Sequence[int], constrained: bool
    ) -> Callable[[], Parser] | None:
        state, is_free = self._first_state(conversation, prompt), not conversation.continue_final_message
        is_free &= not constrained
        if state == State.ANSWER and self._reasons and is_free:
            state = State.MAY_REASON  # A model that was told not to think may do so all the same.
        drops_space = self._drops_space and is_free
        if state == State.ANSWER and not conversation.tools and not drops_space:
            return None
        offer = Offer(self._format.syntax, conversation.tools_by_name(), conversation.parallel_calls)
        return partial(TagParser, self._ids, offer, state, constrained, drops_space)

    def frame(
        self,
        builder: GrammarBuilder,
        answer: str | None,
        arguments: Arguments,
        conversation: Conversation,
        prompt: Sequence[int],
    ) -> str:
        endings = [answer] if answer else []
        if arguments:
            endings.append(self._format.grammar(builder, self._tag, arguments, conversation.parallel_calls))
        thought = f"{builder.ANY_TEXT} {self._tag(END_THINK)}"
        if END_THINK not in self._ids:
            thought = builder.rule(thought, shortest=True)
        openings = {State.MAY_REASON: f"({self._tag(THINK)} {thought})?", State.REASONING: thought}
        return f"{openings.get(self._first_state(conversation, prompt), '')} ({' | '.join(endings)})"

    def _tag(self, tag: str) -> str:
        return f"<[{self._ids[tag]}]>" if tag in self._ids else GrammarBuilder.literal(tag)

    def _first_state(self, conversation: Conversation, prompt: Sequence[int]) -> State:
        if not self._reasons:
            return State.ANSWER
        tail = self._spell(prompt[-_PROMPT_TAIL_TOKENS:]).rstrip()
        # The client may have begun the thought.
        turn = self._last_turn(prompt) if conversation.messages[-1]["role"] == "assistant" else b""
        if tail.endswith(THINK.encode()) or turn.rfind(THINK.encode()) > turn.rfind(END_THINK.encode()):
            return State.REASONING
        answers = conversation.continue_final_message or tail.endswith(END_THINK.encode())
        return State.ANSWER if answers else State.MAY_REASON

    def _last_turn(self, prompt: Sequence[int]) -> bytes:
        """What follows the last special token."""
        texts, tags = self._tokenizer.token_bytes, {self._ids.get(tag) for tag in THINK_TAGS}
        places = reversed(range(len(prompt)))
        start = next((at for at in places if not texts[prompt[at]] and prompt[at] not in tags), 0)
        return self._spell(prompt[start:])

    def _spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._tokenizer.spelled_bytes.__getitem__, tokens))


def _drops_first_space(tokenizer: Tokenizer) -> bool:
    """SentencePiece starts every word with a space, which its decoder drops from the first."""
    words = (token for token, text in enumerate(tokenizer.token_bytes) if text[:1] == b" " and text.strip())
    word = next(words, None)
    return word is not None and not tokenizer.decode([word], skip_special_tokens=False).startswith(" ")
