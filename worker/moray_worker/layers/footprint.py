"""How much memory a rank's weights will take, from its plan alone."""

import math

import torch

from moray_kernels import WeightFormat
from moray_worker.checkpoint.formats import Cut, Storage
from moray_worker.checkpoint.joins import Join
from moray_worker.checkpoint.source import Read

_GPU_TILE = 64
"""The GPU pads a quantised matrix's rows and depth to multiples of this."""
# For each 32 weights. The kernels have one layout for both sizes of INT8 block, and one for all FP8.
_GPU_SCALE_BYTES = {"mxfp4": 1, "nvfp4": 2, "int4": 2, "int8": 4, "fp8": 2}


def held_bytes(part: Read | Cut | Join, dtype: torch.dtype, *, on_gpu: bool) -> int:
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
        return _unpacked_bytes(storage, matrices * rows * depth) + vector_bytes
    rows, depth = (size + -size % _GPU_TILE for size in (rows, depth))
    code_bytes = 16 if storage.format.is_four_bit else 32
    scale_bytes = 4 if storage.offsets else _GPU_SCALE_BYTES[storage.format.value]
    return matrices * rows * depth // 32 * (code_bytes + scale_bytes) + vector_bytes


def table_bytes(table: Join, dtype: torch.dtype) -> int:
    count = math.prod(table.result_shape)
    plain = table.storage.format is WeightFormat.DENSE
    return count * dtype.itemsize if plain else _unpacked_bytes(table.storage, count)


def _unpacked_bytes(storage: Storage, count: int) -> int:
    """Of `Weights` as they are loaded, before a backend repacks them."""
    scale_bytes = 1 if storage.format in (WeightFormat.MXFP4, WeightFormat.NVFP4) else 4
    scales = 0 if storage.block == 1 else count // storage.block * (1 + storage.offsets)
    return (count // 2 if storage.format.is_four_bit else count) + scales * scale_bytes
