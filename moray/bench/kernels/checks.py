"""Compares a result with the reference's, so that no wrong kernel is timed."""

import math

import torch
from torch import Tensor

# The loosest bound in the kernels' tests: the scan's, whose operands are rounded to bfloat16.
TOLERANCE = 2**-4
FP8_TOLERANCE = 2**-3
"""For `rms_errors`, where attention's queries and weights are rounded to FP8."""


class MismatchError(Exception):
    """A result is not the reference's."""


def relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each element's error, as a share of its own size plus its row's root mean square. NaN is infinite."""
    actual, expected = actual.double(), expected.double()
    allowed = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt() + 1e-30
    return ((actual - expected).abs() / allowed).nan_to_num(math.inf)


def rms_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """The length of each row's error, as a share of the row's own. NaN is infinite."""
    actual, expected = actual.double(), expected.double()
    return ((actual - expected).norm(dim=-1) / (expected.norm(dim=-1) + 1e-30)).nan_to_num(math.inf)


def check(what: str, actual: Tensor, expected: Tensor, *, in_fp8: bool = False) -> float:
    """The largest error, if it is within the bound."""
    if actual.shape != expected.shape:
        raise MismatchError(f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    errors, bound = (rms_errors, FP8_TOLERANCE) if in_fp8 else (relative_errors, TOLERANCE)
    worst = errors(actual, expected).max().item()
    if worst > bound:
        raise MismatchError(f"{what} differs from the reference by {worst:.2g}; the bound is {bound}")
    return worst


def spread(rows: int, most: int, device: torch.device) -> Tensor:
    """Which rows to check where the reference is slow: evenly spaced, with the first and the last."""
    return torch.linspace(0, rows - 1, min(rows, most), device=device).round().long()
