"""Limits on JSON that a client supplies, whichever protocol carried it."""

import json
from typing import Any

from moray_coordinator.errors import InvalidRequest

MAX_NESTING = 128
_CONTAINERS = frozenset((dict, list))


def check_nesting(field: str, value: Any) -> None:
    level = [value] if type(value) in _CONTAINERS else []
    for _ in range(MAX_NESTING):
        groups = [each.values() if isinstance(each, dict) else each for each in level]
        # The first test passes over a long list of token ids at C's speed.
        groups = [group for group in groups if not _CONTAINERS.isdisjoint(map(type, group))]
        level = [item for group in groups for item in group if type(item) in _CONTAINERS]
        if not level:
            return
    raise InvalidRequest(field, f"is nested more than {MAX_NESTING} levels deep")


def parse_json(field: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(field, f"is not valid JSON: {error}") from None
    check_nesting(field, value)
    return value


def checked_json(field: str, value: Any, most_bytes: int) -> str:
    """`value` as JSON text, which is known to be valid Unicode."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except (TypeError, ValueError):
        raise InvalidRequest(field, "must hold only valid Unicode text and finite numbers") from None
    if size > most_bytes:
        raise InvalidRequest(field, f"takes {size} bytes, and the limit is {most_bytes}")
    return text
