"""Compares a result with the reference's, so that no wrong kernel is timed."""

import math

import torch
from torch import Tensor

# The loosest bound in the kernels' tests: the scan's, whose operands are rounded to bfloat16.
TOLERANCE = 2**-4


class MismatchError(Exception):
    """A result is not the reference's."""


def relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each element's error, as a share of its own size plus its row's root mean square. NaN is infinite."""
    actual, expected = actual.double(), expected.double()
    allowed = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt() + 1e-30
    return ((actual - expected).abs() / allowed).nan_to_num(math.inf)


def check(what: str, actual: Tensor, expected: Tensor) -> float:
    """The largest relative error, if it is within the tolerance."""
    if actual.shape != expected.shape:
        raise MismatchError(f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    worst = relative_errors(actual, expected).max().item()
    if worst > TOLERANCE:
        raise MismatchError(f"{what} differs from the reference by {worst:.2g}; the bound is {TOLERANCE}")
    return worst


def spread(rows: int, most: int, device: torch.device) -> Tensor:
    """Which rows to check where the reference is slow: evenly spaced, with the first and the last."""
    return torch.linspace(0, rows - 1, min(rows, most), device=device).round().long()
