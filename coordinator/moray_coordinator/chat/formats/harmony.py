"""gpt-oss, whose reasoning, answer and calls are each a message of their own:

<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>
"""

from collections.abc import Callable, Sequence
from functools import partial

from moray_coordinator.chat.conversation import Conversation
from moray_coordinator.chat.formats.call_format import Arguments
from moray_coordinator.chat.parser import Parser, ThoughtEnd
from moray_coordinator.chat.parts import Kind
from moray_coordinator.chat.reading.harmony import CALL, CHANNEL, END, MARKERS, RETURN, START, HarmonyParser
from moray_coordinator.chat.tools import FUNCTIONS
from moray_coordinator.text.grammar import GrammarBuilder
from moray_coordinator.text.tokenizer import Tokenizer

PARSER_NAMES = ("openai", "openai_gptoss")
_NEXT_MESSAGE = f"{END}{START}assistant{CHANNEL}"


class Harmony:
    name = "harmony"
    end_markers = (RETURN, CALL)

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._ids = {marker: tokenizer.added_token_ids[marker] for marker in MARKERS}
        self._markers = {token: marker for marker, token in self._ids.items()}
        self._token_bytes = tokenizer.token_bytes
        closing, opening = (tokenizer.encode(each, False) for each in (_NEXT_MESSAGE, f"{CHANNEL}analysis"))
        self.thought_end = ThoughtEnd(closing, [opening[:2]])

    def parser_maker(
        self, conversation: Conversation, prompt: Sequence[int], constrained: bool
    ) -> Callable[[], Parser] | None:
        within = self._open_message(prompt) if conversation.continue_final_message else None
        tools = conversation.tools_by_name()
        return partial(HarmonyParser, self._markers, tools, conversation.parallel_calls, within)

    def frame(
        self,
        builder: GrammarBuilder,
        answer: str | None,
        arguments: Arguments,
        conversation: Conversation,
        prompt: Sequence[int],
    ) -> str:
        start, channel, constrain, message, end = (f"<[{self._ids[each]}]>" for each in MARKERS[:5])
        endings = [f'"final" {message} {answer}'] if answer else []
        for name, grammar in arguments.items():
            header = builder.literal(f"commentary to={FUNCTIONS}{name} ")
            endings.append(f'{header} {constrain} "json" {message} {grammar}')
        thought = f'"analysis" {message} {builder.ANY_TEXT} {end} {start} "assistant" {channel}'
        return f"{channel} ({thought})? ({' | '.join(endings)})"

    def _open_message(self, prompt: Sequence[int]) -> Kind:
        at = next((at for at in reversed(range(len(prompt))) if prompt[at] == self._ids[CHANNEL]), 0)
        channel = b"".join(self._token_bytes[token] for token in prompt[at : at + len("<analysis")])
        return "reasoning" if channel.startswith(b"analysis") else "text"
