"""Turn the description of a rank's slices into tensors and prepared matrices on its device."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor

from moray_kernels import Matrix, Operations, Weights
from moray_worker.checkpoint.formats import Cut
from moray_worker.checkpoint.joins import Join
from moray_worker.checkpoint.source import Read, Source
from moray_worker.checkpoint.table import Table


class Loader:
    def __init__(self, source: Source, operations: Operations) -> None:
        self.operations = operations
        self.loaded_bytes = 0
        """What all that was returned takes on the device."""
        self._source = source

    def vector(self, reads: Read | Sequence[Read]) -> Tensor:
        """One slice, or several end to end, in float32."""
        parts = [reads] if isinstance(reads, Read) else reads
        vector = torch.cat([self._read(part) for part in parts]).float()
        self.loaded_bytes += vector.nbytes
        return vector

    def matrix(self, plan: Cut | Join) -> Matrix:
        weights = self.weights(plan)
        _release_temporaries()
        matrix = self.operations.prepare(weights)
        del weights
        _release_temporaries()
        return self._counted(matrix)

    def table(self, plan: Cut | Join) -> Table:
        table = Table(self.weights(plan), self.operations.options.dtype)
        _release_temporaries()
        self.loaded_bytes += table.nbytes
        return table

    def router(self, weight: Read, bias: Read | None) -> Matrix:
        values = self._read(weight)
        return self._counted(self.operations.prepare_router(values, self._read(bias) if bias else None))

    def weights(self, plan: Cut | Join) -> Weights:
        """On the device, but neither prepared nor counted."""
        if isinstance(plan, Join):
            return plan.weights([self.weights(part) for part in plan.parts])
        tensors = {field: self._read(read) for field, read in plan.reads().items()}
        return plan.weights(tensors, self.operations.options.dtype)

    def _counted(self, matrix: Matrix) -> Matrix:
        self.loaded_bytes += matrix.nbytes
        return matrix

    def _read(self, read: Read) -> Tensor:
        return self._source.read(read, self.operations.device)


def _release_temporaries() -> None:
    """Otherwise a lasting tensor would be placed in a larger freed block, and strand the rest of it."""
    torch.cuda.empty_cache()  # It does nothing without a GPU.


def parts_in(plan: object) -> Iterator[Read | Cut | Join]:
    """Every vector and matrix anywhere in a tree of dataclasses and tuples."""
    if isinstance(plan, Read | Cut | Join):
        yield plan
    elif isinstance(plan, tuple):
        for item in plan:
            yield from parts_in(item)
    elif is_dataclass(plan):
        yield from parts_in(tuple(getattr(plan, field.name) for field in fields(plan)))


def reads_in(plan: object) -> Iterator[Read]:
    for part in parts_in(plan):
        if isinstance(part, Read):
            yield part
        else:
            yield from (read for cut in part.cuts for read in cut.reads().values())
