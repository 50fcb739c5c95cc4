"""What the loader asks of a file format: slices of named tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Normal:
    mean: float
    std: float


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
    dummy: Normal | range
    """What sensible values look like: their distribution, or the range of their bytes."""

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

    @abstractmethod
    def check(self, reads: Iterable[Read]) -> None:
        """Refuse, before anything is read, a tensor that is missing, misshapen, or in none of `reads`."""

    @abstractmethod
    def read(self, read: Read, device: torch.device) -> Tensor:
        """A contiguous tensor that the caller owns."""
