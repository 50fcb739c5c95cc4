"""The weight of an RMSNorm. Every rank has all of it."""

import torch
from torch import Tensor

from moray_worker.checkpoint.source import Normal, Read
from moray_worker.describe.spec import ModelSpec
from moray_worker.layers.kind import Target
from moray_worker.layers.sharding import NEAR_ONE


class NormShard:
    def __init__(self, name: str, model: ModelSpec, width: int, multiplier: float = 1.0) -> None:
        self.epsilon, self._offset, self._multiplier = model.norm_epsilon, model.norm_offset, multiplier
        dummy = Normal(NEAR_ONE.mean / multiplier - self._offset, NEAR_ONE.std / multiplier)
        self.weight = Read(name, (width,), torch.bfloat16, (), dummy)

    def load(self, target: Target) -> Tensor:
        return target.reader.vector(self.weight).add_(self._offset).mul_(self._multiplier)
