"""Mamba-2, between its input and output products."""

import torch
from torch import Tensor

from moray_kernels import Batch, Cache, Mamba
from moray_worker.checkpoint.reader import Loader
from moray_worker.layers.collectives import Group
from moray_worker.layers.shards import MambaShard


class MambaBranch:
    def __init__(self, shard: MambaShard, loader: Loader, group: Group, epsilon: float, index: int) -> None:
        self._operations, self._group, self._epsilon = loader.operations, group, epsilon
        self.shape = shape = shard.shape
        self.output_width = shape.width
        self._widths = [shape.width, shape.conv_channels, shape.heads]
        self.input_width = sum(self._widths)
        conv_weight = loader.vector(shard.conv_weight).flatten(1)
        self._layer = Mamba(
            shape=shape,
            conv_weight=conv_weight,
            conv_bias=(
                loader.vector(shard.conv_bias) if shard.conv_bias else conv_weight.new_zeros(len(conv_weight))
            ),
            decay_rate=-torch.exp(loader.vector(shard.a_log)),
            skip=loader.vector(shard.skip),
            dt_bias=loader.vector(shard.dt_bias),
            layer=index,
            first_head=shard.first_head,
        )
        self._norm = loader.vector(shard.norm) if shard.norm else None
        self._spec = shard.spec

    def forward(self, projected: Tensor, cache: Cache, batch: Batch, out: Tensor) -> None:
        operations = self._operations
        gate, xbc, dt = projected.split(self._widths, dim=1)
        xbc = operations.convolve(xbc, self._layer, cache, batch)
        y = operations.ssm(xbc, dt, self._layer, cache, batch)
        mean_square = self._mean_square_across_ranks if self._group.size > self._spec.groups else None
        group_width = self.shape.width // self.shape.groups
        operations.gated_norm(y, gate, self._norm, group_width, self._epsilon, out, mean_square)

    def _mean_square_across_ranks(self, squares: Tensor) -> Tensor:
        """Ranks outnumber groups, so this one has heads of only one. All groups share one all-reduce."""
        spec = self._spec
        group_heads = spec.heads // spec.groups
        own = self._layer.first_head // group_heads
        if spec.groups > 1:
            squares = torch.nn.functional.pad(squares, (own, spec.groups - 1 - own))
        return self._group.all_reduce(squares)[:, own : own + 1] / (group_heads * spec.head_size)
