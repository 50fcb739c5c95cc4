"""What every operation's benchmark shares."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from moray.bench.kernels.floors import Ceilings
from moray.bench.kernels.timing import microseconds
from moray_kernels import KernelOptions, Operations, ReferenceOperations, create_operations

_shared_operations = functools.cache(create_operations)


@dataclass(frozen=True)
class Rig:
    device: torch.device
    ceilings: Ceilings
    time: Callable[..., float] = microseconds
    create: Callable[[KernelOptions, torch.device], Operations] = _shared_operations

    def operations(self, **options: Any) -> Operations:
        return self.create(KernelOptions(**options), self.device)

    @property
    def reference(self) -> ReferenceOperations:
        return ReferenceOperations(KernelOptions(dtype=torch.float32, ssu_algorithm="simple"), self.device)
