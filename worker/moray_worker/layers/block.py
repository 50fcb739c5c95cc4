"""A residual block: a norm, a body, and one all-reduce."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from moray_kernels import Batch, Cache, CacheLayout
from moray_worker.checkpoint.reader import Loader
from moray_worker.layers.collectives import Group
from moray_worker.layers.costs import Cost
from moray_worker.layers.feed_forward import Mlp, Moe
from moray_worker.layers.mixer import Mixer
from moray_worker.layers.shards import BlockShard, MixerShard, MoeShard


class Block:
    def __init__(
        self,
        shard: BlockShard,
        loader: Loader,
        group: Group,
        *,
        epsilon: float,
        index: int,
        uniform_routing: bool = False,
    ) -> None:
        self._operations, self._group, self._epsilon = loader.operations, group, epsilon
        self._norm = loader.vector(shard.norm)
        self._body: Mixer | Moe | Mlp
        if isinstance(shard.body, MixerShard):
            self._body = Mixer(shard.body, loader, group, epsilon, index)
        elif isinstance(shard.body, MoeShard):
            self._body = Moe(shard.body, loader, uniform_routing=uniform_routing)
        else:
            self._body = Mlp(shard.body, loader)

    def cache_layouts(self) -> list[CacheLayout]:
        branches = self._body.branches if isinstance(self._body, Mixer) else []
        return [branch.shape.cache_layout(self._operations.options) for branch in branches]

    def costs(self, rows: int, context: int) -> Iterator[Cost]:
        return self._body.costs(rows, context)

    def forward(
        self, update: Tensor, residual: Tensor | None, caches: Sequence[Cache], batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """The hidden state, in and out, is `update + residual`: the next norm does the addition."""
        x, residual = self._operations.add_rms_norm(update, residual, self._norm, self._epsilon)
        body = self._body
        update = body.forward(x, caches, batch) if isinstance(body, Mixer) else body.forward(x)
        return self._group.all_reduce(update), residual
