"""Limits on JSON that a client supplies, whichever protocol carried it."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from moray_coordinator.errors import InvalidRequest

MAX_NESTING = 128
MAX_VALUES = 2**21
MAX_COSTLY_VALUES = 2**19  # All but whole numbers and nulls.

_CONTAINERS = frozenset((dict, list))
_WINDOW = 2**16


def parse_json(field: str, text: str) -> Any:
    is_long = len(text) > 2 * MAX_COSTLY_VALUES  # Each such value takes at least two characters.
    if is_long:
        check_counts(field, [text])
    try:
        # Other threads get their turn only while Python code runs, which this lambda is.
        whole = (lambda digits: int(digits)) if is_long else None
        value = json.loads(text, parse_int=whole, parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise InvalidRequest(field, f"is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequest(field, f"is nested more than {MAX_NESTING} levels deep") from None
    _check_nesting(field, value)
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


def check_counts(field: str, texts: Iterable[str]) -> None:
    """Of JSON texts together. It comes before parsing, where three bytes can become sixty of memory."""
    costly = commas = 0
    for outside, quotes in chain.from_iterable(map(_outside_strings, texts)):
        costly += quotes + 2 * sum(map(outside.count, "[{.eE"))  # In halves, as a string has two quotes.
        commas += outside.count(",")
        if costly > 2 * MAX_COSTLY_VALUES:
            raise InvalidRequest(field, f"holds over {MAX_COSTLY_VALUES} values other than whole numbers")
        if commas >= MAX_VALUES:
            raise InvalidRequest(field, f"holds over {MAX_VALUES} values")


def _outside_strings(text: str) -> Iterator[tuple[str, int]]:
    """For each window of the text: what is in no string, and how many quotes there are."""
    window, quotes = "", 0
    for start in range(0, len(text), _WINDOW):
        half_escape = "\\" * window.endswith("\\")
        window = (half_escape + text[start : start + _WINDOW]).replace("\\\\", "").replace('\\"', "")
        pieces = window.split('"')
        yield "".join(pieces[quotes % 2 :: 2]), len(pieces) - 1
        quotes += len(pieces) - 1


def _check_nesting(field: str, value: Any) -> None:
    level = [value] if type(value) in _CONTAINERS else []
    for _ in range(MAX_NESTING):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        # The first test passes over a long list of token ids at C's speed.
        nested = (group for group in groups if not _CONTAINERS.isdisjoint(map(type, group)))
        level = [item for group in nested for item in group if type(item) in _CONTAINERS]
        if not level:
            return
    raise InvalidRequest(field, f"is nested more than {MAX_NESTING} levels deep")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number
