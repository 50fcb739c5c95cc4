"""What every operation's benchmark shares."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from moray.bench.kernels.floors import Work
from moray.bench.kernels.peers import Peers
from moray.bench.kernels.timing import microseconds
from moray_kernels import KernelOptions, Operations, ReferenceOperations, create_operations
from moray_kernels.cuda.profiling import Ceilings

_shared_operations = functools.cache(create_operations)


@dataclass(frozen=True)
class Rig:
    device: torch.device
    ceilings: Ceilings
    peers: Peers
    time: Callable[..., float] = microseconds
    create: Callable[[KernelOptions, torch.device], Operations] = _shared_operations

    def floor_us(self, work: Work) -> float:
        return 1e6 * self.ceilings.least_seconds(*work)

    def operations(self, **options: Any) -> Operations:
        return self.create(KernelOptions(**options), self.device)

    @property
    def reference(self) -> ReferenceOperations:
        return ReferenceOperations(KernelOptions(dtype=torch.float32, ssu_algorithm="simple"), self.device)
