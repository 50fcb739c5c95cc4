"""Attention, Mamba-2 or both, sharing one input product and one output product."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from moray_kernels import Batch, Cache
from moray_worker.checkpoint.reader import Loader
from moray_worker.layers.attention import AttentionBranch
from moray_worker.layers.collectives import Group
from moray_worker.layers.costs import Cost, cache_cost, product_cost
from moray_worker.layers.mamba import MambaBranch
from moray_worker.layers.shards import MixerShard


class Mixer:
    def __init__(self, shard: MixerShard, loader: Loader, group: Group, epsilon: float, index: int) -> None:
        self._operations = loader.operations
        self._inputs = [loader.matrix(plan) for plan in shard.inputs]
        self._outputs = [loader.matrix(plan) for plan in shard.outputs]
        self.branches: list[AttentionBranch | MambaBranch] = []
        if shard.attention:
            self.branches.append(AttentionBranch(shard.attention, loader))
        if shard.mamba:
            self.branches.append(MambaBranch(shard.mamba, loader, group, epsilon, index))

    def forward(self, x: Tensor, caches: Sequence[Cache], batch: Batch) -> Tensor:
        """`caches` has one cache for each branch."""
        projected, inputs = _side_by_side(x, [matrix.rows for matrix in self._inputs])
        for matrix, out in zip(self._inputs, inputs, strict=True):
            self._operations.linear(x, matrix, out=out)

        mixed, outputs = _side_by_side(x, [branch.output_width for branch in self.branches])
        calls = []
        for branch, cache, out in zip(self.branches, caches, outputs, strict=True):
            calls.append(partial(branch.forward, projected[:, : branch.input_width], cache, batch, out))
            projected = projected[:, branch.input_width :]
        self._operations.concurrently(calls)

        if len(self._outputs) == 1:
            return self._operations.linear(mixed, self._outputs[0])
        first, second = map(self._operations.linear, outputs, self._outputs)
        return first.add_(second)

    def costs(self, rows: int, context: int) -> Iterator[Cost]:
        yield from (product_cost(matrix, rows) for matrix in (*self._inputs, *self._outputs))
        yield from (
            cache_cost(branch.shape, self._operations.options, rows, context) for branch in self.branches
        )


def _side_by_side(like: Tensor, widths: list[int]) -> tuple[Tensor, Sequence[Tensor]]:
    """A new tensor, and its column slices of these widths."""
    whole = like.new_empty((len(like), sum(widths)))
    return whole, whole.split(widths, dim=1) if len(widths) > 1 else (whole,)
