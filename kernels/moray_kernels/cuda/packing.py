"""Repacks published weights into the layouts of sources/products/formats.cuh."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moray_kernels.cuda.card import Card
from moray_kernels.options import KernelError
from moray_kernels.weights import Matrix, WeightFormat, Weights

PANEL_ROWS = 64
CHUNK_DEPTH = 64


@dataclass(frozen=True)
class Layout:
    identifier: int
    record_bytes: int
    """Of one panel's chunk."""


BF16 = Layout(0, 8192)
_MXFP4 = Layout(1, 2048 + 128)
_NVFP4 = Layout(2, 2048 + 256)


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    layout: Layout
    data: Tensor
    """uint8 `[experts, bytes]`."""
    row_scales: Tensor | None
    bias: Tensor | None
    plain: Tensor | None = None
    """For cuBLAS: the same memory as `data`, if this is one unscaled bfloat16 matrix."""
    plain_bias: Tensor | None = None

    @property
    def experts(self) -> int:
        return len(self.data)


@dataclass(frozen=True)
class PackedRouter(Matrix):
    """A float32 router is held as two bfloat16 terms, in neighbouring rows, which keep 16 of its bits."""

    terms: int
    matrix: PackedMatrix
    bias: Tensor | None


def packed(matrix: Matrix) -> PackedMatrix:
    if not isinstance(matrix, PackedMatrix):
        raise KernelError("this matrix was not prepared by the CUDA backend")
    return matrix


def pack(card: Card, weights: Weights) -> PackedMatrix:
    weights = weights.to(card.device)
    if weights.depth % 8:
        raise KernelError(f"the GPU kernels need a matrix depth that is a multiple of 8, not {weights.depth}")
    experts = math.prod(weights.values.shape[:-2])
    row_scales, bias = (
        None if v is None else v.float().contiguous() for v in (weights.row_scales, weights.bias)
    )
    plain = plain_bias = None
    if weights.format is WeightFormat.DENSE:
        values = weights.values.to(torch.bfloat16).contiguous()
        layout, data = BF16, values.view(experts, -1).view(torch.uint8)
        if values.dim() == 2 and row_scales is None:
            plain, plain_bias = values, None if bias is None else bias.bfloat16()
    else:
        layout, data, factors = _pack_fp4(card, weights, experts)
        row_scales = factors if row_scales is None else factors * row_scales
    nbytes = sum(part.nbytes for part in (data, row_scales, bias, plain_bias) if part is not None)
    return PackedMatrix(
        weights.rows, weights.depth, nbytes, layout, data, row_scales, bias, plain, plain_bias
    )


def _pack_fp4(card: Card, weights: Weights, experts: int) -> tuple[Layout, Tensor, Tensor]:
    """Also returns the factor for each row that the re-coded scales leave over."""
    assert weights.scales is not None
    codes, scales = weights.values, weights.scales.view(torch.uint8)
    if weights.format is WeightFormat.MXFP4:
        layout, largest = _MXFP4, scales.amax(-1)
        # A row's largest scale becomes 2^127, and a code is read as 2^-126 times its value.
        recoded = 254 - (largest[..., None] - scales).clamp_(max=254)
        factors = torch.where(largest == 255, torch.nan, largest.view(torch.float8_e8m0fnu).float() / 2)
    else:
        layout, sizes = _NVFP4, scales & 127
        if bool((sizes != scales).any()):
            codes = codes ^ (scales >> 7).repeat_interleave(8, dim=-1) * 0x88
        recoded = _normalized_e4m3(card.device)[sizes.int()]
        factors = torch.where(sizes.amax(-1) == 127, torch.nan, 256.0)
    records = math.ceil(weights.rows / PANEL_ROWS) * math.ceil(weights.depth / CHUNK_DEPTH)
    data = torch.empty((experts, records * layout.record_bytes), dtype=torch.uint8, device=card.device)
    stacked = codes.reshape(experts, weights.rows, -1).contiguous()
    card.run("repack_fp4", stacked, recoded.contiguous(), data, weights.format.block)
    return layout, data, factors


def _normalized_e4m3(device: torch.device) -> Tensor:
    """Each E4M3 size with five exponent bits, so that none is subnormal. It widens to 2^118 times itself."""
    sizes = torch.arange(128, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0)
    recoded = (sizes.view(torch.int32) >> 20) - ((127 - 21) << 3)
    return recoded.clamp(min=0).to(device, torch.uint8)


def pack_router(card: Card, weight: Tensor, bias: Tensor | None) -> PackedRouter:
    weight = weight.to(card.device, torch.float32)
    leading = weight.bfloat16()
    rest = (weight - leading.float()).bfloat16()
    terms = [leading, rest] if bool(rest.any()) else [leading]
    rows = torch.stack(terms, dim=1).flatten(0, 1)
    matrix = pack(card, Weights(WeightFormat.DENSE, torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % 8))))
    bias = None if bias is None else bias.to(card.device, torch.float32).contiguous()
    return PackedRouter(len(weight), weight.shape[1], matrix.nbytes, len(terms), matrix, bias)
