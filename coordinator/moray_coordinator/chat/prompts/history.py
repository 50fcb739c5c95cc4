"""Rearrangements of a conversation, for formats that cannot write it as it stands. None loses anything."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from moray_coordinator.chat.conversation import Message

Call = dict[str, Any]

INSTRUCTION_ROLES = ("system", "developer")


def results_in_order(messages: list[Message]) -> list[Message]:
    """Few formats write a call's id, so only their order says which result answers which call."""
    arranged = []
    for message, results in _with_results(messages):
        arranged += [message] if message else []
        arranged += [result for _, result in _paired(message, results) if result]
    return arranged


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call is followed by its result. The message's text and reasoning go with the first."""
    arranged = []
    for message, results in _with_results(messages):
        if message and "tool_calls" not in message:
            arranged.append(message)
        for call, result in _paired(message, results):
            if call:
                arranged.append(message | {"tool_calls": [call]})
                message = {"role": "assistant", "content": ""}
            arranged += [result] if result else []
    return arranged


def text_before_calls(messages: list[Message]) -> list[Message]:
    arranged = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            arranged.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        arranged.append(message)
    return arranged


def split_instructions(messages: list[Message]) -> tuple[str | None, list[Message]]:
    """The system and developer messages that open the conversation, as one text, and the rest."""
    count = next(
        (at for at, each in enumerate(messages) if each["role"] not in INSTRUCTION_ROLES), len(messages)
    )
    return "\n\n".join(each["content"] for each in messages[:count]) if count else None, messages[count:]


def _with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message and the results that follow it. Results that follow nothing come with an empty one."""
    last: Message = {}
    for are_results, group in groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            yield last, list(group)
            last = {}
        else:
            *earlier, last = group
            yield from ((message, []) for message in earlier)
    if last:
        yield last, []


def _paired(message: Message, results: list[Message]) -> Iterator[tuple[Call | None, Message | None]]:
    """By id, and in order where a result has none."""
    calls = message.get("tool_calls", ())
    places = {call["id"]: place for place, call in reversed(list(enumerate(calls)))}
    answers: dict[int, Message] = {}
    others = []
    for result in results:
        if (call_id := result.get("tool_call_id")) in places:
            answers[places.pop(call_id)] = result
        else:
            others.append(result)
    unmatched = iter(others)
    for place, call in enumerate(calls):
        yield call, answers.get(place) or next(unmatched, None)
    yield from ((None, result) for result in unmatched)
