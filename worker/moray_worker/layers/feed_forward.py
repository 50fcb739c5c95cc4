"""The MLP and the mixture of experts."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn.functional import silu

from moray_kernels import Activation, Experts, Routing
from moray_worker.checkpoint.reader import Loader
from moray_worker.describe.spec import ActivationSpec
from moray_worker.layers.costs import Cost, experts_cost, product_cost
from moray_worker.layers.shards import MlpShard, MoeShard


class Mlp:
    def __init__(self, shard: MlpShard, loader: Loader) -> None:
        self._operations = loader.operations
        self._up, self._down = loader.matrix(shard.up), loader.matrix(shard.down)
        self._gate = loader.matrix(shard.gate) if shard.gate else None
        self._activation = _activation(shard.activation)

    def forward(self, x: Tensor) -> Tensor:
        linear = self._operations.linear
        if self._gate:
            return linear(silu(linear(x, self._gate)).mul_(linear(x, self._up)), self._down)
        return linear(linear(x, self._up, self._activation), self._down)

    def costs(self, rows: int, context: int) -> Iterator[Cost]:
        return (product_cost(matrix, rows) for matrix in (self._gate, self._up, self._down) if matrix)


class Moe:
    def __init__(self, shard: MoeShard, loader: Loader, *, uniform_routing: bool) -> None:
        self._operations = loader.operations
        spec = shard.spec
        routing = Routing(
            top_k=spec.top_k,
            scoring=spec.scoring,
            selection_bias=loader.vector(shard.selection_bias) if shard.selection_bias else None,
            normalize=spec.normalize,
            scale=spec.scale,
            shared=shard.stacked_shared,
            uniform=uniform_routing,
        )
        self._layer = Experts(
            router=loader.router(shard.router, shard.router_bias),
            routing=routing,
            up=loader.matrix(shard.experts.up),
            down=loader.matrix(shard.experts.down),
            activation=_activation(shard.experts.activation),
        )
        self._shared = Mlp(shard.shared, loader) if shard.shared else None

    def forward(self, x: Tensor) -> Tensor:
        routed = self._operations.experts(x, self._layer)
        return routed.add_(self._shared.forward(x)) if self._shared else routed

    def costs(self, rows: int, context: int) -> Iterator[Cost]:
        yield from (product_cost(self._layer.router, rows), experts_cost(self._layer, rows))
        yield from self._shared.costs(rows, context) if self._shared else ()


def _activation(spec: ActivationSpec) -> Activation:
    return Activation(spec.kind, spec.limit, spec.alpha)
