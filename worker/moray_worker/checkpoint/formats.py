"""How each weight format stores a matrix as tensors, whatever file holds them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moray_kernels import WeightFormat, Weights
from moray_worker.checkpoint.source import Normal, Read
from moray_worker.errors import StartupError
from moray_worker.layers.spec import EXPERT, Linear

_ANY_CODES = range(256)
_RANDOM_CODE_RMS = 2.93
_E4M3_ONE_TO_TWO = range(56, 65)


@dataclass(frozen=True)
class Cut:
    """Some rows and columns of a published matrix, or of every expert's."""

    linear: Linear
    format: WeightFormat
    shape: tuple[int, int]
    rows: range
    columns: range
    experts: int | None = None

    def __post_init__(self) -> None:
        block = self.format.block
        if any(edge % block for edge in (self.columns.start, self.columns.stop, self.shape[1])):
            raise StartupError(
                f"columns {self.columns.start} to {self.columns.stop} of {self.linear.weight} would split a "
                f"{self.format.value} block of {block}; use another --tensor-parallel-size"
            )

    def reads(self) -> dict[str, Read]:
        """What to read for each field of `Weights`."""
        reads = _LAYOUTS[self.format](self)
        if self.linear.bias:
            dummy = Normal(0, 0.02 / self.linear.multiplier)
            reads["bias"] = _read(self, self.linear.bias, self.shape[:1], torch.bfloat16, (self.rows,), dummy)
        return reads

    def weights(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Weights:
        """Make `Weights` of what `reads` gave, with the multiplier folded in. May overwrite the tensors."""
        multiplier = self.linear.multiplier
        bias = tensors["bias"].float() * multiplier if "bias" in tensors else None
        values = tensors["values"]
        if self.format is WeightFormat.DENSE:
            if multiplier != 1:
                # This multiplies in float32 and rounds once, without a float32 copy of a 16-bit matrix.
                values = values.to(torch.promote_types(values.dtype, dtype)).mul_(multiplier)
            values = values.mT if self.linear.transposed else values
            return Weights(self.format, values.to(dtype).contiguous(), bias=bias)
        scales = tensors["scales"].view(torch.uint8)
        weights = Weights(self.format, values.view(*scales.shape[:-1], -1), scales, bias=bias)
        if "row_scales" not in tensors and multiplier == 1:
            return weights
        row_scales = torch.full(scales.shape[:-1], multiplier, device=scales.device)
        if "row_scales" in tensors:
            row_scales *= tensors["row_scales"][..., None]
        return replace(weights, row_scales=row_scales)


def tensor_names(name: str, experts: int | None) -> str | tuple[str, ...]:
    if experts is None or EXPERT not in name:
        return name
    return tuple(name.replace(EXPERT, str(expert)) for expert in range(experts))


def _read(
    cut: Cut,
    name: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    index: tuple[range, ...],
    dummy: Normal | range,
) -> Read:
    if cut.experts is not None and EXPERT not in name:
        shape, index = (cut.experts, *shape), (range(cut.experts), *index)
    return Read(tensor_names(name, cut.experts), shape, dtype, index, dummy)


def _grouped(
    cut: Cut, suffix: str, group: int, dtype: torch.dtype, dummy: range, inner: tuple[int, ...] = ()
) -> Read:
    """A tensor with one entry for each `group` of columns."""
    shape = (cut.shape[0], cut.shape[1] // group, *inner)
    columns = range(cut.columns.start // group, cut.columns.stop // group)
    return _read(cut, cut.linear.weight + suffix, shape, dtype, (cut.rows, columns), dummy)


def _dummy_std(cut: Cut) -> float:
    """The size of weight with which a product keeps the size of its input."""
    return 1 / math.sqrt(cut.shape[1]) / cut.linear.multiplier


def _dense(cut: Cut) -> dict[str, Read]:
    order = -1 if cut.linear.transposed else 1
    shape, index = cut.shape[::order], (cut.rows, cut.columns)[::order]
    return {"values": _read(cut, cut.linear.weight, shape, torch.bfloat16, index, Normal(0, _dummy_std(cut)))}


def _mxfp4(cut: Cut) -> dict[str, Read]:
    exponent = 127 + math.floor(math.log2(_dummy_std(cut) / _RANDOM_CODE_RMS))
    return {
        "values": _grouped(cut, "_blocks", 32, torch.uint8, _ANY_CODES, inner=(16,)),
        "scales": _grouped(cut, "_scales", 32, torch.uint8, range(exponent, exponent + 2)),
    }


def _nvfp4(cut: Cut) -> dict[str, Read]:
    global_scale = Normal(_dummy_std(cut) / _RANDOM_CODE_RMS / 1.5, 0)
    return {
        "values": _grouped(cut, "", 2, torch.uint8, _ANY_CODES),
        "scales": _grouped(cut, "_scale", 16, torch.float8_e4m3fn, _E4M3_ONE_TO_TWO),
        "row_scales": _read(cut, f"{cut.linear.weight}_scale_2", (), torch.float32, (), global_scale),
    }


_LAYOUTS: dict[WeightFormat, Callable[[Cut], dict[str, Read]]] = {
    WeightFormat.DENSE: _dense,
    WeightFormat.MXFP4: _mxfp4,
    WeightFormat.NVFP4: _nvfp4,
}
