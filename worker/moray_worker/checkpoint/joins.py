"""Join matrices at load, so that one product does the work of several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from moray_kernels import WeightFormat, Weights
from moray_worker.checkpoint.formats import Cut
from moray_worker.errors import StartupError

_Way = Literal["rows", "interleaved", "columns", "experts"]


@dataclass(frozen=True)
class Join:
    """Matrices of one format, as one.

    `rows` puts them one below another, `interleaved` takes a row of each in turn, `columns` puts plain ones
    side by side, and `experts` makes one stack.
    """

    way: _Way
    parts: tuple["Cut | Join", ...]
    padding: int = 0
    """Rows of zeros at the end, when joining by `rows`."""

    def __post_init__(self) -> None:
        if any(part.format is not self.format for part in self.parts):
            names = " and ".join(cut.linear.weight for cut in self.cuts)
            raise StartupError(f"{names} must be quantised alike")

    @property
    def format(self) -> WeightFormat:
        return self.parts[0].format

    @property
    def cuts(self) -> list[Cut]:
        return [cut for part in self.parts for cut in (part.cuts if isinstance(part, Join) else [part])]

    def weights(self, parts: Sequence[Weights]) -> Weights:
        if len(parts) == 1 and not self.padding:
            return parts[0]
        values = self._join([part.values for part in parts])
        scales = None
        if self.format is not WeightFormat.DENSE:
            scales = self._join([part.scales for part in parts if part.scales is not None])
        row_scales = self._join_vectors(parts, [part.row_scales for part in parts], absent=1.0)
        bias = self._join_vectors(parts, [part.bias for part in parts], absent=0.0)
        return Weights(self.format, values, scales, row_scales, bias)

    def _join(self, matrices: list[Tensor]) -> Tensor:
        if self.way == "columns":
            return torch.cat(matrices, dim=-1)
        if self.way == "interleaved":
            return torch.stack(matrices, dim=-2).flatten(-3, -2)
        if self.way == "experts":
            return torch.cat([matrix.view(-1, *matrix.shape[-2:]) for matrix in matrices])
        return torch.cat([*matrices, matrices[0].new_zeros(self.padding, matrices[0].shape[-1])])

    def _join_vectors(
        self, parts: Sequence[Weights], vectors: list[Tensor | None], absent: float
    ) -> Tensor | None:
        """Join what has one number for each row."""
        if all(vector is None for vector in vectors):
            return None
        filled = [
            torch.full(part.values.shape[:-1], absent, device=part.values.device) if each is None else each
            for part, each in zip(parts, vectors, strict=True)
        ]
        # Joined by columns, the biases land side by side, and add up.
        return self._join([vector[..., None] for vector in filled]).sum(-1)
