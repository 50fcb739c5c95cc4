"""RMSNorm, plain and gated."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()
    return (weight * wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)


def norm_then_gate(y: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    normed = rms_norm(y.float().unflatten(-1, (-1, len(weight))), weight, epsilon)
    return (normed.flatten(-2) * silu(gate.float())).to(y.dtype)


def gated_norm(
    y: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    group_width: int,
    epsilon: float,
    mean_square: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    gated = y.float() * silu(gate.float())
    if weight is None:
        return gated.to(y.dtype)
    groups = gated.unflatten(-1, (-1, group_width))
    squares = groups.square().sum(-1)
    mean = mean_square(squares) if mean_square else squares / group_width
    return (weight * (groups * torch.rsqrt(mean + epsilon)[..., None]).flatten(-2)).to(y.dtype)
