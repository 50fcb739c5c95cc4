"""Counts a large message's fields before it is parsed, since two bytes can become a hundred of memory."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from moray_coordinator.errors import InvalidRequest

MAX_FIELDS = 2**19
MAX_NUMBERS = 2**23

_LARGE_BYTES = 2**19
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_UNFINISHED = bytes(range(128, 256))  # Bytes that a varint goes on after.


@dataclass(frozen=True)
class Unparsed:
    """Stands in for a large request, whose handler parses it in a thread."""

    kind: Any
    data: bytes

    def parse(self) -> Any:
        with suppress(DecodeError, IndexError, KeyError):
            _check_counts(self.data, self.kind.DESCRIPTOR)
            return self.kind.FromString(self.data)
        raise InvalidRequest("request", f"is not a valid {self.kind.DESCRIPTOR.name}")


class LeaveLargeUnparsed(grpc.aio.ServerInterceptor):
    """For the methods that are marked `takes_unparsed`."""

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], call: Any) -> Any:
        handler = await continuation(call)
        if not hasattr(handler and (handler.unary_unary or handler.unary_stream), "takes_unparsed"):
            return handler
        parse = handler.request_deserializer
        return handler._replace(
            request_deserializer=lambda data: (
                Unparsed(parse.__self__, data) if len(data) > _LARGE_BYTES else parse(data)
            )
        )


def _check_counts(data: bytes, descriptor: Any) -> None:
    fields = numbers = 0
    spans = [(0, len(data), descriptor)]
    while spans:
        at, end, descriptor = spans.pop()
        while at < end:
            fields += 1
            if fields > MAX_FIELDS:
                raise InvalidRequest("request", f"holds over {MAX_FIELDS} fields")
            tag, at = _varint(data, at)
            if tag & 7 not in (_VARINT, _SIZED):
                at += _FIXED_BYTES[tag & 7]
                continue
            size, at = _varint(data, at)
            if tag & 7 == _VARINT:
                continue
            start, at = at, at + size
            if at > end:
                raise DecodeError
            field = descriptor.fields_by_number.get(tag >> 3)
            if field and field.message_type:
                spans.append((start, at, field.message_type))
            elif field and field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
                numbers += len(data[start:at].translate(None, _UNFINISHED))
    if numbers > MAX_NUMBERS:
        raise InvalidRequest("request", f"holds over {MAX_NUMBERS} numbers")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 127) << 7 * place
        if data[at + place] < 128:
            return value, at + place + 1
    raise DecodeError
