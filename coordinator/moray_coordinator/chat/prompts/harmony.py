"""gpt-oss's prompts, as the Harmony library renders them. The checkpoint's template only comes close.

The library is the tests' oracle, and cannot serve: it takes quadratic time over one long word, and a
megabyte of spaces makes it panic.
"""

from collections.abc import Iterator
from datetime import date
from itertools import chain

from moray_coordinator.chat.conversation import Conversation, Message
from moray_coordinator.chat.prompts import history
from moray_coordinator.chat.prompts.harmony_tools import describe_tools
from moray_coordinator.chat.reading.harmony import CALL, CHANNEL, CONSTRAIN, END, MESSAGE, START
from moray_coordinator.chat.tools import FUNCTIONS
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.text.markup import Markup, own
from moray_coordinator.text.template import join_prompt
from moray_coordinator.text.tokenizer import Tokenizer

_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_CHANNELS = "# Valid channels: analysis, commentary, final. Channel must be included for every message."
_CALLS_CHANNEL = "Calls to these tools must go to the commentary channel: 'functions'."


class HarmonyPrompts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.markup = Markup(tokenizer)

    def render(self, conversation: Conversation) -> str:
        instructions, rest = history.split_instructions(conversation.messages)
        sections = ["# Instructions", instructions] if instructions else []
        sections += [describe_tools(conversation.tools)] if conversation.tools else []
        messages = [_message("system", _system_text(conversation))]
        messages += [_message("developer", "\n\n".join(sections))] if sections else []
        text = join_prompt(chain(messages, _turns(history.one_call_a_turn(rest))))
        if conversation.continue_final_message:
            last = conversation.messages[-1]
            text += "" if last["content"] or "reasoning" in last else _message("assistant", "", "final")
            return text.removesuffix(own(END))
        return text + f"{own(START)}assistant" if conversation.add_generation_prompt else text


def _system_text(conversation: Conversation) -> str:
    arguments = conversation.template_arguments
    if arguments.get("builtin_tools"):
        raise InvalidRequest("chat_template_kwargs", "cannot set builtin_tools: Moray runs none")
    effort = conversation.nearest_effort(("low", "medium", "high"))
    effort = effort or ("low" if arguments.get("enable_thinking") is False else "medium")
    about = f"{arguments.get('model_identity', _IDENTITY)}\nKnowledge cutoff: 2024-06"
    channels = f"{_CHANNELS}\n{_CALLS_CHANNEL}" if conversation.tools else _CHANNELS
    return f"{about}\nCurrent date: {date.today()}\n\nReasoning: {effort}\n\n{channels}"


def _turns(messages: list[Message]) -> Iterator[str]:
    """Reasoning is shown only until it has led to an answer, as in training."""
    last_answer = max((at for at, each in enumerate(messages) if _is_answer(each)), default=-1)
    names: dict[str | None, str] = {}  # By the call's id, and under None the latest.
    for at, message in enumerate(messages):
        role, content = message["role"], message["content"]
        if role == "user":
            yield _message(f"user:{message['name']}" if "name" in message else "user", content)
        elif role == "tool":
            name = names.get(message.get("tool_call_id")) or message.get("name") or names.get(None, "unknown")
            yield _message(FUNCTIONS + name, content, "commentary to=assistant")
        elif role != "assistant":
            yield _message("developer", f"# Instructions\n\n{content}")
        else:
            if "reasoning" in message and at > last_answer:
                yield _message("assistant", message["reasoning"], "analysis")
            if content:
                yield _message("assistant", content, "final" if _is_answer(message) else "commentary")
            for call in message.get("tool_calls", ()):
                name = names[call["id"]] = names[None] = call["function"]["name"]
                channel = f"commentary to={FUNCTIONS}{name} {own(CONSTRAIN)}json"
                yield _message("assistant", call["written_arguments"], channel, CALL)


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"]) and "tool_calls" not in message


def _message(author: str, text: str, channel: str = "", end: str = END) -> str:
    return f"{own(START)}{author}{own(CHANNEL) + channel if channel else ''}{own(MESSAGE)}{text}{own(end)}"
