"""A request's whole conversation: its own items, and what it refers to in the store."""

import asyncio
import json

from moray_coordinator.chat.conversation import Message
from moray_coordinator.errors import InvalidRequest, UnknownResponse
from moray_coordinator.frontends.openai.responses.events import response_id_of
from moray_coordinator.frontends.openai.responses.items import Item, add_items
from moray_coordinator.frontends.openai.responses.request import ResponseRequest
from moray_coordinator.frontends.openai.responses.store import ResponseStore, Stored

MAX_ITEMS = 2**15
MAX_REFERRED_BYTES = 2**25  # A short reference can stand for a long reply.


async def conversation_of(body: ResponseRequest, store: ResponseStore) -> list[Message]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if (
        not isinstance(items, list)
        or len(items) > MAX_ITEMS
        or not all(isinstance(each, dict) for each in items)
    ):
        raise InvalidRequest("input", f"must be text, or a list of at most {MAX_ITEMS} items")
    previous = (
        store.get("previous_response_id", body.previous_response_id) if body.previous_response_id else None
    )
    if not items and not previous:
        raise InvalidRequest("input", "is empty")
    referred = {
        index: store.get(f"input[{index}].id", response_id_of(str(item.get("id"))))
        for index, item in enumerate(items)
        if item.get("type") == "item_reference" or item.keys() == {"id"}
    }
    if sum(len(stored.output) for stored in referred.values()) > MAX_REFERRED_BYTES:
        raise InvalidRequest("input", f"refers to over {MAX_REFERRED_BYTES} bytes of stored output")
    return await asyncio.to_thread(_messages, previous, list(items), referred)


def _messages(previous: Stored | None, items: list[Item], referred: dict[int, Stored]) -> list[Message]:
    for index, stored in referred.items():
        found = [each for each in json.loads(stored.output) if each["id"] == items[index]["id"]]
        if not found:
            raise UnknownResponse(f"input[{index}].id", "names no stored item")
        items[index] = found[0]
    messages = json.loads(previous.conversation) if previous else []
    add_items(messages, json.loads(previous.output) if previous else [])
    add_items(messages, items)
    return messages
