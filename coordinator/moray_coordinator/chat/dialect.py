"""A model's way of chatting: its template going in, and its reply format coming out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from moray_coordinator.chat import harmony, tags
from moray_coordinator.chat.conversation import Conversation
from moray_coordinator.chat.parser import Parser
from moray_coordinator.chat.tagged_calls import spell_out_tools
from moray_coordinator.text.template import ChatTemplate
from moray_coordinator.text.tokenizer import Tokenizer
from moray_worker.contract.errors import StartupError


@dataclass(frozen=True)
class Dialect:
    template: ChatTemplate
    replies: harmony.Harmony | tags.Tags

    def encode(self, conversation: Conversation) -> list[int]:
        messages, variables = self.replies.template_inputs(conversation)
        if not self.template.mentions("developer"):
            messages = [
                each | {"role": "system"} if each["role"] == "developer" else each for each in messages
            ]
        if not self.template.mentions("tools"):
            messages = spell_out_tools(messages, conversation.tools)
        elif conversation.tools:
            variables["tools"] = [{"type": "function", "function": tool} for tool in conversation.tools]
        if conversation.reasoning_effort:
            variables["reasoning_effort"] = conversation.reasoning_effort
        variables |= conversation.template_arguments
        variables["add_generation_prompt"] = conversation.add_generation_prompt
        return self.template.encode(messages, variables, conversation.continue_final_message)

    def parser_maker(
        self, conversation: Conversation, prompt: Sequence[int], constrained: bool
    ) -> Callable[[], Parser | None]:
        return partial(self.replies.parser, conversation, prompt, constrained)


def choose_dialect(
    template: ChatTemplate, tokenizer: Tokenizer, reasoning_parser: str = "auto", tool_parser: str = "auto"
) -> Dialect:
    """The template and the tokenizer tell the format. The two parser settings can overrule them."""
    ids = tokenizer.added_token_ids
    named_harmony = reasoning_parser == "openai_gptoss" or tool_parser == "openai"
    missing = [marker for marker in harmony.MARKERS if marker not in ids]
    if named_harmony and missing:
        raise StartupError(f"the Harmony parser was asked for, but the tokenizer has no {missing[0]} token")
    if named_harmony or (reasoning_parser == "auto" and not missing and template.mentions(harmony.CHANNEL)):
        return Dialect(template, harmony.Harmony({marker: ids[marker] for marker in harmony.MARKERS}))
    reasons = template.mentions(tags.THINK) if reasoning_parser == "auto" else reasoning_parser != "none"
    tag_ids = {tag: ids[tag] for tag in tags.TAGS if tag in ids}
    return Dialect(template, tags.Tags(tag_ids, tokenizer.spelled_bytes, reasons))
