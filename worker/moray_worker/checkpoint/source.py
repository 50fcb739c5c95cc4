"""What the reader asks of a file format: slices of named tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from moray_worker.contract.errors import StartupError


@dataclass(frozen=True)
class Normal:
    mean: float
    std: float


@dataclass(frozen=True)
class Records:
    """Random bytes, but for some float16 fields in the last dimension. Half the records have them negated."""

    halves: tuple[tuple[int, float], ...]
    """The first byte and the value of each field."""


Dummy = Normal | Records | range
"""What sensible values look like: their distribution, or the range of their bytes."""


@dataclass(frozen=True)
class Read:
    """A slice of one stored tensor, or the same slice of several alike, stacked."""

    name: str | tuple[str, ...]
    shape: tuple[int, ...]
    """Of each whole tensor."""
    dtype: torch.dtype
    """As published. Where that is a plain float, a file may hold any other."""
    index: tuple[range, ...]
    """What to take of the leading dimensions."""
    dummy: Dummy

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,) if isinstance(self.name, str) else self.name

    @property
    def stack(self) -> tuple[int, ...]:
        """The dimension that stacking adds, if any."""
        return () if isinstance(self.name, str) else (len(self.name),)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(part.start, part.stop) for part in self.index)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.stack, *map(len, self.index), *self.shape[len(self.index) :])

    @property
    def elements(self) -> int:
        return math.prod(self.result_shape)


class Source(ABC):
    @abstractmethod
    def has(self, name: str) -> bool: ...

    def is_plain(self, name: str) -> bool:
        """Whether the tensor is stored as plain floats, whatever the config says."""
        return False

    @abstractmethod
    def check(self, reads: Iterable[Read]) -> None:
        """Refuse, before anything is read, a tensor that is missing, misshapen, or in none of `reads`."""

    @abstractmethod
    def read(self, read: Read, device: torch.device) -> Tensor:
        """A contiguous tensor that the caller owns."""


def refuse_tensors(problem: str, names: list[str]) -> None:
    if names:
        first = names[0] if names[0].isprintable() else repr(names[0])
        more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        raise StartupError(f"the checkpoint {problem} tensor {first:.200}{more}")


def without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Writers differ over dimensions of 1, which do not change the layout."""
    return tuple(size for size in shape if size != 1)
