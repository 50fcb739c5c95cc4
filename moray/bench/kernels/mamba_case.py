"""The inputs that Moray and its peers share in a case of the SSU or the scan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moray.bench.kernels.inputs import normal, random_mamba
from moray_kernels import Batch, Cache, Mamba, MambaShape, Operations

PHILOX_ROUNDS = 5


class Stepper(NamedTuple):
    """One way to run a case's decode step, again and again, on a state of its own."""

    step: Callable[[], Tensor]
    advance: Callable[[], object] = lambda: None
    """The host's bookkeeping after each step."""
    cycle: int = 1
    """Steps from one write of the state to the next."""


@dataclass(frozen=True)
class MambaCase:
    layer: Mamba
    xbc: Tensor
    dt: Tensor
    state: Tensor
    """Where every contender starts. Slot 0 belongs to no sequence."""
    slots: Tensor
    """Each sequence's slot."""

    @classmethod
    def random(
        cls, shape: MambaShape, sequences: int, length: int, state_dtype: torch.dtype, device: torch.device
    ) -> "MambaCase":
        layer = random_mamba(shape, device)
        # FlashInfer takes these two in bfloat16.
        layer = replace(layer, skip=layer.skip.bfloat16().float(), dt_bias=layer.dt_bias.bfloat16().float())
        xbc, dt = (normal(sequences * length, n, device=device) for n in (shape.conv_channels, shape.heads))
        state_shape = (sequences + 1, shape.heads, shape.head_size, shape.state_size)
        state = torch.randn(state_shape, dtype=state_dtype, device=device)
        return cls(layer, xbc, dt, state, torch.randperm(sequences, device=device).int() + 1)

    @property
    def x_b_c(self) -> tuple[Tensor, Tensor, Tensor]:
        """Views of `xbc`: `[tokens, heads or groups, size]`."""
        shape = self.layer.shape
        x, b, c = self.xbc.split((shape.width, *2 * [shape.groups * shape.state_size]), dim=1)
        by_group = (shape.groups, shape.state_size)
        return x.unflatten(1, (shape.heads, -1)), b.unflatten(1, by_group), c.unflatten(1, by_group)

    def cache_for(self, operations: Operations) -> Cache:
        cache = self.layer.shape.cache_layout(operations.options).allocate(len(self.state), self.state.device)
        cache["state"].copy_(self.state)
        return cache

    def expected(
        self, reference: Operations, sequence: int, xbc: Tensor, dt: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The outputs of one sequence that goes on with these tokens, and its last state, in float32."""
        state = self.state[int(self.slots[sequence])].float()
        cache = {"state": torch.stack((state, state))}
        batch = Batch.from_rows([], [(1, 1, len(xbc))], no_pages(state.device))
        return reference.ssm(xbc.float(), dt, self.layer, cache, batch), cache["state"][1]


def no_pages(device: torch.device) -> Tensor:
    return torch.zeros((1, 1), dtype=torch.int32, device=device)
