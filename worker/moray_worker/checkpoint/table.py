"""An embedding table, which stays quantised: only the rows that are looked up are widened."""

import math

import torch
from torch import Tensor

from moray_kernels import Operations, WeightFormat, Weights
from moray_worker.checkpoint.joins import Join


def table_bytes(plan: Join, dtype: torch.dtype) -> int:
    count = math.prod(plan.result_shape)
    return count * dtype.itemsize if plan.storage.format is WeightFormat.DENSE else plan.storage.nbytes(count)


class Table:
    """Plain or integer weights. `Weights.dequantize` would do, but takes twice the launches."""

    def __init__(self, weights: Weights, operations: Operations) -> None:
        self.values = weights.values.contiguous()
        self._dtype, self._take = operations.options.dtype, operations.take
        self._scales, self._offsets = (
            None if tensor is None else tensor.float().contiguous()
            for tensor in (weights.scales, weights.offsets)
        )
        self._pairs = None
        if weights.format is WeightFormat.INT4:
            byte = torch.arange(256, device=self.values.device)
            self._pairs = (torch.stack((byte & 15, byte >> 4), dim=1) - 8).to(torch.int8)

    @property
    def nbytes(self) -> int:
        return sum(
            tensor.nbytes for tensor in (self.values, self._scales, self._offsets) if tensor is not None
        )

    def look_up(self, rows: Tensor) -> Tensor:
        codes = self._take(self.values, rows)
        if self._scales is None:
            return codes
        if self._pairs is not None:
            codes = self._pairs[codes.int()].flatten(1)
        scales = self._take(self._scales, rows)[..., None]
        blocks = codes.unflatten(1, (scales.shape[1], -1))
        out = torch.empty(blocks.shape, dtype=self._dtype, device=blocks.device)
        if self._offsets is None:
            return torch.mul(blocks, scales, out=out).flatten(1)
        return torch.add(blocks * scales, self._take(self._offsets, rows)[..., None], out=out).flatten(1)
