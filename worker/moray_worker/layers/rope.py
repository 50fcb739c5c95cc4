"""The frequencies of rotary position embedding."""

import math

import torch
from torch import Tensor

from moray_kernels import Rope
from moray_worker.describe.spec import DividedFrequencies, Llama3Scaling, RopeSpec, YarnScaling


def build_rope(spec: RopeSpec, head_size: int, device: torch.device) -> Rope:
    """YaRN and Llama 3 slow the low frequencies by a factor, keep the high ones, and blend in between."""
    turned = int(head_size * spec.fraction)
    frequencies = 1 / spec.base ** (torch.arange(0, turned, 2, dtype=torch.float32) / turned)
    scaling = spec.scaling
    if scaling is None:
        return Rope(frequencies.to(device))
    if isinstance(scaling, DividedFrequencies):
        return Rope((frequencies / torch.tensor(scaling.divisors)).to(device))
    if isinstance(scaling, YarnScaling):
        slowed, magnitude = _yarn_ramp(scaling, spec.base, turned), scaling.magnitude
    else:
        slowed, magnitude = _llama3_ramp(scaling, frequencies), 1.0
    return Rope(frequencies.lerp(frequencies / scaling.factor, slowed.clamp(0, 1)).to(device), magnitude)


def _yarn_ramp(scaling: YarnScaling, base: float, turned: int) -> Tensor:
    def pair_that_turns(turns: float) -> float:
        """The index of the frequency that makes so many turns over the original context."""
        return turned / 2 * math.log(scaling.original_positions / (math.tau * turns), base)

    start, end = pair_that_turns(scaling.beta_fast), pair_that_turns(scaling.beta_slow)
    if scaling.truncate:
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, turned - 1)
    return (torch.arange(turned // 2) - start) / ((end - start) or 1e-3)


def _llama3_ramp(scaling: Llama3Scaling, frequencies: Tensor) -> Tensor:
    turns = frequencies * (scaling.original_positions / math.tau)
    blended = scaling.high_frequency_factor - scaling.low_frequency_factor
    return (scaling.high_frequency_factor - turns) / (blended or 1e-9)
