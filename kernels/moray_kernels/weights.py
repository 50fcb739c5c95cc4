"""Weight matrices, as checkpoints publish them and as a backend keeps them."""

import enum
from dataclasses import dataclass

import torch
from torch import Tensor

from moray_kernels.options import KernelError

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class WeightFormat(enum.Enum):
    DENSE = "dense"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"

    @property
    def block(self) -> int:
        """How many inputs share one scale."""
        return {"dense": 1, "mxfp4": 32, "nvfp4": 16}[self.value]


@dataclass(frozen=True)
class Weights:
    """One `[rows, depth]` matrix, or a stack `[experts, rows, depth]`, in the published layout."""

    format: WeightFormat
    values: Tensor
    """Floats `[..., rows, depth]`, or E2M1 codes as uint8 `[..., rows, depth / 2]`, low nibble first."""
    scales: Tensor | None = None
    """One byte for each block, `[..., rows, depth / block]`: E8M0 for MXFP4, E4M3 for NVFP4."""
    row_scales: Tensor | None = None
    """float32 `[..., rows]`. NVFP4's global scale, repeated, so that matrices can be joined."""
    bias: Tensor | None = None
    """`[..., rows]`."""

    def __post_init__(self) -> None:
        if self.values.dim() not in (2, 3):
            raise KernelError(f"weights have 2 or 3 dimensions, not {tuple(self.values.shape)}")
        outer = self.values.shape[:-1]
        if self.format is not WeightFormat.DENSE:
            blocks, rest = divmod(self.depth, self.format.block)
            if self.values.dtype != torch.uint8 or rest:
                raise KernelError(f"{self.format.value} codes are uint8, in blocks of {self.format.block}")
            if (
                self.scales is None
                or self.scales.element_size() != 1
                or self.scales.shape != (*outer, blocks)
            ):
                raise KernelError(f"{self.format.value} weights need one-byte scales of {(*outer, blocks)}")
        for name, vector in (("row_scales", self.row_scales), ("bias", self.bias)):
            if vector is not None and vector.shape != outer:
                raise KernelError(f"{name} must have shape {tuple(outer)}, not {tuple(vector.shape)}")

    @property
    def rows(self) -> int:
        return self.values.shape[-2]

    @property
    def depth(self) -> int:
        return self.values.shape[-1] * (1 if self.format is WeightFormat.DENSE else 2)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.values, self.scales, self.row_scales, self.bias

    def expert(self, index: int | slice) -> "Weights":
        scales, row_scales, bias = (None if part is None else part[index] for part in self.tensors[1:])
        return Weights(self.format, self.values[index], scales, row_scales, bias)

    def to(self, device: torch.device) -> "Weights":
        scales, row_scales, bias = (None if part is None else part.to(device) for part in self.tensors[1:])
        return Weights(self.format, self.values.to(device), scales, row_scales, bias)

    def dequantize(self) -> Tensor:
        """The matrix in float32, without its bias."""
        if self.scales is None:
            matrix = self.values.float()
        else:
            codes = torch.stack((self.values & 15, self.values >> 4), dim=-1).flatten(-2)
            blocks = torch.tensor(_E2M1, device=codes.device)[codes.int()].unflatten(
                -1, (-1, self.format.block)
            )
            scale_type = torch.float8_e8m0fnu if self.format is WeightFormat.MXFP4 else torch.float8_e4m3fn
            matrix = (blocks * self.scales.view(scale_type).float()[..., None]).flatten(-2)
        return matrix if self.row_scales is None else matrix * self.row_scales[..., None]


@dataclass(frozen=True)
class Matrix:
    """What `Operations.prepare` makes of `Weights`. Only the backend that made it can read it."""

    rows: int
    depth: int
    nbytes: int
