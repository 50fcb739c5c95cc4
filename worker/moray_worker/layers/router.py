"""What chooses each token's experts, and weighs them. Every rank has all of it."""

import torch

from moray_kernels import Matrix, Routing
from moray_worker.checkpoint.source import Normal, Read
from moray_worker.describe.spec import RouterSpec
from moray_worker.layers.kind import Target
from moray_worker.layers.sharding import SMALL


class RouterShard:
    def __init__(self, spec: RouterSpec, hidden: int) -> None:
        self.spec, dtype = spec, torch.float32 if spec.float32 else torch.bfloat16
        self.weight = Read(spec.linear.weight, (spec.experts, hidden), dtype, (), Normal(0, hidden**-0.5))
        self.bias, self.selection_bias = (
            Read(name, (spec.experts,), dtype, (), SMALL) if name else None
            for name in (spec.linear.bias, spec.selection_bias)
        )
        self.parts = [self.weight, self.bias, self.selection_bias]

    def load(self, target: Target, shared: int) -> tuple[Matrix, Routing]:
        """Every token also takes `shared` more experts."""
        spec = self.spec
        routing = Routing(
            top_k=spec.top_k,
            scoring=spec.scoring,
            selection_bias=target.reader.vector(self.selection_bias) if self.selection_bias else None,
            normalize=spec.normalize,
            scale=spec.scale,
            shared=shared,
            uniform=target.uniform_routing,
        )
        return target.reader.router(self.weight, self.bias), routing
