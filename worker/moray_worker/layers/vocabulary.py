"""The embedding and the output head. Each rank holds the rows of some of the tokens."""

from dataclasses import replace

import torch
from torch import Tensor

from moray_kernels import GreedyHead, WeightFormat, Weights
from moray_worker.checkpoint.joins import Join
from moray_worker.layers.kind import Cost, Target, product_costs
from moray_worker.layers.sharding import ROW_ALIGNMENT, Share

_FEWEST_SHORTLISTED_WEIGHTS = 2**26  # A smaller head is read sooner than a shortlist is made.


class VocabularyShard:
    def __init__(self, share: Share) -> None:
        model = share.model
        self.size = model.vocab_size
        self.padded_rows = rows = -(-self.size // (share.size * ROW_ALIGNMENT)) * ROW_ALIGNMENT
        """The head's rows, the same on every rank."""
        self.tokens = range(self.size)[share.rank * rows : (share.rank + 1) * rows]
        head = embedding = share.by_rows(model.embedding, self.size, self.tokens)
        if not model.tied:
            head = share.by_rows(replace(model.head, multiplier=1.0), self.size, self.tokens)
        padding = rows - len(self.tokens)
        # The extra row of zeros stands for the other ranks' tokens.
        self.embedding = Join("rows", (embedding,), padding + (share.size > 1))
        # A quantised head is repacked for the kernels, and so cannot share the table's memory.
        shares_table = model.tied and embedding.storage.format is WeightFormat.DENSE
        self.head_rows = Join("rows", (head,), padding)
        self.head = None if shares_table else self.head_rows
        weights = rows * model.hidden_size
        is_worthwhile = head.storage.format is WeightFormat.DENSE and weights >= _FEWEST_SHORTLISTED_WEIGHTS
        self.shortlist_bytes = weights * 9 // 8 + 4 * rows if is_worthwhile else 0
        """What `Vocabulary.shortlist` takes on a GPU."""


class Vocabulary:
    def __init__(self, shard: VocabularyShard, target: Target) -> None:
        reader, group = target.reader, target.group
        self._operations, self._group = reader.operations, group
        self.own_tokens = shard.tokens
        self.own_padded_size = shard.padded_rows
        self.padded_size = shard.padded_rows * group.size
        self._table = reader.table(shard.embedding)
        if shard.head:
            self._head = reader.matrix(shard.head)
        else:
            self._head = reader.operations.prepare(
                Weights(WeightFormat.DENSE, self._table.values[: shard.padded_rows])
            )
        self._greedy_head: GreedyHead | None = None
        self._shortlist_bytes = shard.shortlist_bytes
        rows = torch.full((shard.size,), len(self._table.values) - 1, dtype=torch.int32)
        rows[shard.tokens.start : shard.tokens.stop] = torch.arange(len(shard.tokens))
        self._row_of_token = rows.to(reader.operations.device)

    def shortlist(self) -> None:
        self._greedy_head = self._operations.greedy_head(self._head, len(self.own_tokens))

    def greedy_head(self, rows: int, is_greedy: bool) -> GreedyHead | None:
        """What may stand in for `own_logits` in such a step, once there is a shortlist."""
        return self._greedy_head if is_greedy and rows == 1 else None

    def costs(self, rows: int, is_greedy: bool) -> list[Cost]:
        (head,) = product_costs(rows, self._head)
        if self.greedy_head(rows, is_greedy):
            head = head._replace(moved_bytes=self._shortlist_bytes)
        return [head, Cost("sampling", 4 * rows * self.own_padded_size)]

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._group.all_reduce(self._own_embedding(token_ids))

    def embed_for_block(self, token_ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """As an update and a residual, so that the first norm adds the ranks' terms like any others."""
        own = self._own_embedding(token_ids)
        return own, torch.zeros_like(own) if self._group.size > 1 else None

    def _own_embedding(self, token_ids: Tensor) -> Tensor:
        rows = token_ids if self._group.size == 1 else self._operations.take(self._row_of_token, token_ids)
        return self._table.look_up(rows)

    def own_logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """float32 `[rows, own_padded_size]`. The first columns are those of `own_tokens`."""
        return self._operations.logits(hidden, self._head, out)

    def gather(self, own_logits: Tensor) -> Tensor:
        """`[rows, ranks, own_padded_size]`."""
        return self._group.all_gather(own_logits).transpose(0, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 `[rows, padded_size]`."""
        return self.gather(self.own_logits(hidden)).flatten(1)
