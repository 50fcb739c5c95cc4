"""The inputs that Moray and its peers share in a case of the SSU or the scan."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moray.bench.kernels.inputs import normal, random_delta_net, random_mamba
from moray_kernels import Batch, Cache, DeltaNet, DeltaNetShape, Mamba, MambaShape, Operations
from moray_kernels.parameters import Recurrence

PHILOX_ROUNDS = 5


class Stepper(NamedTuple):
    """One way to run a case's decode step, again and again, on a state of its own."""

    step: Callable[[], Tensor]
    advance: Callable[[], object] = lambda: None
    """The host's bookkeeping after each step."""
    cycle: int = 1
    """Steps from one write of the state to the next."""
    load: Callable[[], object] = lambda: None
    """Takes up the case's new inputs, if `step` reads copies of them. It is not timed."""


@dataclass(frozen=True)
class RecurrentCase(ABC):
    layer: Recurrence
    xbc: Tensor
    dt: Tensor
    state: Tensor
    """Where every contender starts. Slot 0 belongs to no sequence."""
    slots: Tensor
    """Each sequence's slot."""

    @abstractmethod
    def run(self, operations: Operations, xbc: Tensor, dt: Tensor, cache: Cache, batch: Batch) -> Tensor: ...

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
        return self.run(reference, xbc.float(), dt, cache, batch), cache["state"][1]


@dataclass(frozen=True)
class MambaCase(RecurrentCase):
    layer: Mamba

    def run(self, operations: Operations, xbc: Tensor, dt: Tensor, cache: Cache, batch: Batch) -> Tensor:
        return operations.ssm(xbc, dt, self.layer, cache, batch)


@dataclass(frozen=True)
class DeltaNetCase(RecurrentCase):
    """`xbc` is v, k and q, and `dt` is a and b."""

    layer: DeltaNet

    def run(self, operations: Operations, xbc: Tensor, dt: Tensor, cache: Cache, batch: Batch) -> Tensor:
        return operations.delta_rule(xbc, dt, self.layer, cache, batch)


def random_case(
    shape: MambaShape | DeltaNetShape,
    sequences: int,
    length: int,
    state_dtype: torch.dtype,
    device: torch.device,
) -> MambaCase | DeltaNetCase:
    def tensors(scalars: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        xbc, dt = (normal(sequences * length, n, device=device) for n in (shape.conv_channels, scalars))
        state_shape = (sequences + 1, shape.heads, shape.head_size, shape.state_size)
        state = torch.randn(state_shape, dtype=state_dtype, device=device)
        return xbc, dt, state, torch.randperm(sequences, device=device).int() + 1

    if isinstance(shape, DeltaNetShape):
        return DeltaNetCase(random_delta_net(shape, device), *tensors(2 * shape.heads))
    layer = random_mamba(shape, device)
    # FlashInfer takes these two in bfloat16.
    layer = replace(layer, skip=layer.skip.bfloat16().float(), dt_bias=layer.dt_bias.bfloat16().float())
    return MambaCase(layer, *tensors(shape.heads))


def no_pages(device: torch.device) -> Tensor:
    return torch.zeros((1, 1), dtype=torch.int32, device=device)
