"""Turn the description of a rank's slices into tensors and prepared matrices on its device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from moray_kernels import Matrix, Operations, WeightFormat, Weights
from moray_worker.checkpoint.cuts import Cut
from moray_worker.checkpoint.joins import Join
from moray_worker.checkpoint.source import Read, Source
from moray_worker.checkpoint.table import Table

Part = Read | Cut | Join
"""A vector or a router, or a matrix."""

_GPU_TILE = 64
"""The GPU pads a quantised matrix's rows and depth to multiples of this."""
# For each 32 weights. The kernels have one layout for both sizes of INT8 block.
_GPU_SCALE_BYTES = {"mxfp4": 1, "nvfp4": 2, "int4": 2, "int8": 4, "fp8": 2}


class Reader:
    def __init__(self, source: Source, operations: Operations) -> None:
        self.operations = operations
        self.loaded_bytes = 0
        """What all that was returned takes on the device."""
        self._source = source

    def vector(self, *reads: Read) -> Tensor:
        """One slice, or several end to end, in float32."""
        vector = torch.cat([self._read(read) for read in reads]).float()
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
        table = Table(self.weights(plan), self.operations)
        _release_temporaries()
        self.loaded_bytes += table.nbytes
        return table

    def router(self, weights: Sequence[Read], bias: Read | None) -> Matrix:
        values = torch.cat([self._read(read) for read in weights])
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


def reads_of(part: Part) -> Iterable[Read]:
    return [part] if isinstance(part, Read) else (read for cut in part.cuts for read in cut.reads().values())


def held_bytes(part: Part, dtype: torch.dtype, *, on_gpu: bool) -> int:
    """What a `Reader` will make of it, known before anything is read."""
    if isinstance(part, Read):
        is_gpu_router = on_gpu and len(part.shape) == 2
        return part.elements * (part.dtype.itemsize if is_gpu_router else 4)
    storage, (matrices, rows, depth) = part.storage, part.result_shape
    vectors = any(cut.linear.bias for cut in part.cuts) + storage.has_row_scales
    vector_bytes = 4 * vectors * matrices * rows
    # The reference operations keep only stacks of experts quantised.
    if storage.format is WeightFormat.DENSE or not (on_gpu or matrices > 1):
        return matrices * rows * depth * dtype.itemsize + vector_bytes
    if not on_gpu:
        return storage.nbytes(matrices * rows * depth) + vector_bytes
    rows, depth = (size + -size % _GPU_TILE for size in (rows, depth))
    code_bytes = 16 if storage.format.is_four_bit else 32
    return matrices * rows * depth // 32 * (code_bytes + _gpu_scale_bytes(part)) + vector_bytes


def _gpu_scale_bytes(matrix: Cut | Join) -> int:
    """For each 32 weights."""
    storage = matrix.storage
    if storage.block == 1:
        return 0
    each = 4 if storage.offsets else _GPU_SCALE_BYTES[storage.format.value]
    repeats = all(cut.encoding.repeats_scales(cut) for cut in matrix.cuts)
    return each // 2 if storage.format is WeightFormat.INT4 and repeats else each
