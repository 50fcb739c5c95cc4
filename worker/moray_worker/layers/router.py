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
        matrices = (spec.linear.weight, spec.experts), (spec.shared_gate, 1)
        dummy = Normal(0, hidden**-0.5)
        self.weights = [Read(name, (rows, hidden), dtype, (), dummy) for name, rows in matrices if name]
        self.bias, self.selection_bias = (
            Read(name, (spec.experts,), dtype, (), SMALL) if name else None
            for name in (spec.linear.bias, spec.selection_bias)
        )
        self.parts = [*self.weights, self.bias, self.selection_bias]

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
            gated_shared=spec.shared_gate is not None,
            uniform=target.uniform_routing,
        )
        return target.reader.router(self.weights, self.bias), routing
