"""Attention, between its input and output products."""

from torch import Tensor

from moray_kernels import Attention, Batch, Cache
from moray_worker.checkpoint.reader import Loader
from moray_worker.layers.rope import build_rope
from moray_worker.layers.shards import AttentionShard


class AttentionBranch:
    def __init__(self, shard: AttentionShard, loader: Loader) -> None:
        self._operations = loader.operations
        self.shape = shape = shard.shape
        self.output_width = shape.heads * shape.head_size
        self._widths = [self.output_width, *[shape.kv_heads * shape.head_size] * 2]
        self.input_width = sum(self._widths)
        rope = build_rope(shard.rope, shape.head_size, loader.operations.device) if shard.rope else None
        self._layer = Attention(shape, rope, loader.vector(shard.sinks) if shard.sinks else None)

    def forward(self, projected: Tensor, cache: Cache, batch: Batch, out: Tensor) -> None:
        q, k, v = projected.split(self._widths, dim=1)
        self._operations.attention(q, k, v, self._layer, cache, batch, out)
