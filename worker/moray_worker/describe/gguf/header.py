"""Parse the header of one GGUF file.

The `gguf` package's reader takes seconds over a real vocabulary, trusts every count, and needs a local file.
"""

import math
import struct
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from moray_worker.contract.errors import StartupError
from moray_worker.describe.mapping import refuse_lfs_pointer

MAGIC = b"GGUF"

_MOST_HEADER_BYTES = 256 << 20
_MOST_ENTRIES = 1 << 16
_MOST_ARRAY_ITEMS = 1 << 21
_READ_AHEAD_BYTES = 1 << 20
_NUMBER_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class TensorType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int


_TYPE_NUMBERS = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    8: TensorType("Q8_0", 32, 34),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    # Q4_K_M and Q5_K_M files fall back to these two where a row is not whole blocks of 256.
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
}
TENSOR_TYPES = {each.name: each for each in _TYPE_NUMBERS.values()}


class StoredTensor(NamedTuple):
    file: str
    shape: tuple[int, ...]
    """Outermost first, which is the reverse of the file's order."""
    type: TensorType
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.type.block_values * self.type.block_bytes


@dataclass(frozen=True)
class Header:
    fields: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(stream: IO[bytes], file: str) -> Header:
    """Every tensor of the result lies within the file, and has a type that Moray loads."""
    cursor = _Cursor(stream, file)
    start = cursor.take(min(cursor.size, 24))
    refuse_lfs_pointer(start, file)
    if not MAGIC.startswith(start[:4]):
        raise StartupError(f"{file} is not a GGUF file; for safetensors, name the folder with config.json")
    cursor.position = len(MAGIC)
    if (version := cursor.number("I")) not in (2, 3):
        raise StartupError(f"{file} is GGUF version {version}; Moray reads little-endian versions 2 and 3")
    tensor_count, field_count = cursor.count(_MOST_ENTRIES), cursor.count(_MOST_ENTRIES)
    fields = {cursor.string(): cursor.value(cursor.number("I")) for _ in range(field_count)}
    tensors = {(name := cursor.string()): _tensor(cursor, name) for _ in range(tensor_count)}
    if len(fields) < field_count or len(tensors) < tensor_count:
        raise cursor.damage("its header repeats a name")

    alignment = fields.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise cursor.damage("general.alignment is not a positive number")
    data = cursor.position + -cursor.position % alignment
    tensors = {name: tensor._replace(offset=data + tensor.offset) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if (end := tensor.offset + tensor.nbytes) > cursor.size:
            raise cursor.damage(f"tensor {name!r:.80} ends at byte {end:,}, and the file has {cursor.size:,}")
    return Header(fields, tensors)


def _tensor(cursor: "_Cursor", name: str) -> StoredTensor:
    dimensions = cursor.number("I")
    if not 1 <= dimensions <= 4:
        raise cursor.damage(f"tensor {name!r:.80} has {dimensions} dimensions")
    shape = cursor.numbers("Q", dimensions)[::-1]
    number = cursor.number("I")
    if number not in _TYPE_NUMBERS:
        raise StartupError(
            f"{cursor.file}: tensor {name!r:.80} has type {_type_name(number)}; "
            f"Moray loads {', '.join(TENSOR_TYPES)}"
        )
    if 0 in shape or shape[-1] % _TYPE_NUMBERS[number].block_values:
        raise cursor.damage(f"tensor {name!r:.80} has rows that are not whole blocks")
    return StoredTensor(cursor.file, shape, _TYPE_NUMBERS[number], cursor.number("Q"))


def _type_name(number: int) -> str:
    from gguf import GGMLQuantizationType

    return next((each.name for each in GGMLQuantizationType if each == number), f"number {number}")


class _Cursor:
    def __init__(self, stream: IO[bytes], file: str) -> None:
        self.file, self.size, self.position = file, stream.seek(0, 2), 0
        self._stream, self._buffer = stream, bytearray()
        stream.seek(0)

    def damage(self, problem: str) -> StartupError:
        return StartupError(f"{self.file} is cut short or damaged: {problem}")

    def take(self, count: int) -> bytearray:
        start, end = self.position, self.position + count
        if end > len(self._buffer):
            if end <= min(self.size, _MOST_HEADER_BYTES):
                self._buffer += self._stream.read(end - len(self._buffer) + _READ_AHEAD_BYTES)
            if end > len(self._buffer):
                raise self.damage(f"its header claims to reach byte {end:,}, and the file has {self.size:,}")
        self.position = end
        return self._buffer[start:end]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, most: int) -> int:
        count: int = self.number("Q")
        if count > most:
            raise self.damage(f"its header claims a list of {count:,} items")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _ARRAY:
            return self._values(self.number("I"), self.count(_MOST_ARRAY_ITEMS))
        return self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBER_CODES:
            raise self.damage(f"its header holds a value of unknown type {kind}")
        return list(self.numbers(_NUMBER_CODES[kind], count))
