"""The embedding and the output head. Each rank holds the rows of some of the tokens."""

import torch
from torch import Tensor

from moray_kernels import WeightFormat, Weights
from moray_worker.checkpoint.reader import Loader
from moray_worker.layers.collectives import Group
from moray_worker.layers.costs import Cost, product_cost
from moray_worker.layers.shards import VocabularyShard


class Vocabulary:
    def __init__(self, shard: VocabularyShard, loader: Loader, group: Group, vocab_size: int) -> None:
        self._operations, self._group = loader.operations, group
        self.own_tokens = shard.tokens
        self.own_padded_size = shard.padded_rows
        self.padded_size = shard.padded_rows * group.size
        self._table = loader.table(shard.embedding)
        if shard.head:
            self._head = loader.matrix(shard.head)
        else:
            self._head = loader.operations.prepare(
                Weights(WeightFormat.DENSE, self._table.values[: shard.padded_rows])
            )
        rows = torch.full((vocab_size,), len(self._table.values) - 1, dtype=torch.int32)
        rows[shard.tokens.start : shard.tokens.stop] = torch.arange(len(shard.tokens))
        self._row_of_token = rows.to(loader.operations.device)

    def costs(self, rows: int) -> tuple[Cost, Cost]:
        return product_cost(self._head, rows), Cost("sampling", 4 * rows * self.own_padded_size)

    def embed(self, token_ids: Tensor) -> Tensor:
        rows = token_ids if self._group.size == 1 else self._row_of_token.index_select(0, token_ids)
        return self._group.all_reduce(self._table.look_up(rows))

    def own_logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """float32 `[rows, own_padded_size]`. The first columns are those of `own_tokens`."""
        return self._operations.logits(hidden, self._head, out)

    def gather(self, own_logits: Tensor) -> Tensor:
        """`[rows, ranks, own_padded_size]`."""
        return self._group.all_gather(own_logits).transpose(0, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 `[rows, padded_size]`."""
        return self.gather(self.own_logits(hidden)).flatten(1)
