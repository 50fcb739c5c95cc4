"""The headers of all of a model's GGUF files, as one."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from moray_worker.contract.errors import StartupError
from moray_worker.describe.config import Config
from moray_worker.describe.gguf.header import Header, StoredTensor, read_header

ROPE_DIVISORS = "rope_freqs.weight"
PART_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_MOST_ROPE_DIVISORS = 1024

Opener = Callable[[str], IO[bytes]]


@dataclass(frozen=True)
class Gguf:
    fields: Config
    tensors: dict[str, StoredTensor]
    rope_divisors: list[float] | None
    """Llama 3.1's scaling, which the file holds as a tensor."""


def part_names(file: str) -> list[str]:
    """Every part of the split model that `file` belongs to, or just `file`."""
    if not (match := PART_SUFFIX.search(file)):
        return [file]
    return [f"{file[: match.start()]}-{n:05}-of-{match[2]}.gguf" for n in range(1, max(int(match[2]), 1) + 1)]


def read_gguf(file: str) -> Gguf:
    try:
        return read_gguf_through(lambda part: Path(part).open("rb"), file)
    except FileNotFoundError as error:
        raise StartupError(
            f"{error.filename} is missing; the model has {len(part_names(file))} parts"
        ) from None
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error}") from None


def read_gguf_through(opener: Opener, file: str) -> Gguf:
    parts = part_names(file)
    headers = [_read_part(part, index, len(parts), opener) for index, part in enumerate(parts)]
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in (item for header in headers for item in header.tensors.items()):
        if tensors.setdefault(name, tensor) is not tensor:
            raise StartupError(f"tensor {name!r} is in both {tensors[name].file} and {tensor.file}")
    divisors = _read_divisors(tensors.pop(ROPE_DIVISORS), opener) if ROPE_DIVISORS in tensors else None
    return Gguf(Config(headers[0].fields, Path(parts[0]).name), tensors, divisors)


def _read_part(file: str, index: int, count: int, opener: Opener) -> Header:
    with opener(file) as stream:
        header = read_header(stream, file)
    claimed = header.fields.get("split.no", 0), header.fields.get("split.count") or 1
    if claimed != (index, count):
        raise StartupError(
            f"{file} is named as part {index + 1} of {count}, but has split.no {claimed[0]!r:.20} and "
            f"split.count {claimed[1]!r:.20}; a split model's names end like -00001-of-00003.gguf"
        )
    return header


def _read_divisors(tensor: StoredTensor, opener: Opener) -> list[float]:
    if tensor.type.name != "F32" or len(tensor.shape) != 1 or tensor.shape[0] > _MOST_ROPE_DIVISORS:
        raise StartupError(f"tensor {ROPE_DIVISORS} in {tensor.file} must be a short F32 vector")
    with opener(tensor.file) as stream:
        stream.seek(tensor.offset)
        return list(struct.unpack(f"<{tensor.shape[0]}f", stream.read(tensor.nbytes)))
