"""A checkpoint's own multi-token prediction head. It shares the model's embedding and output head."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moray_kernels import Batch, Cache
from moray_worker.describe.spec import MtpSpec
from moray_worker.layers.block import Block
from moray_worker.layers.draft_head import DraftHead, DraftHeadShard, whole
from moray_worker.layers.kind import Target
from moray_worker.layers.norm import NormShard
from moray_worker.layers.sharding import Share
from moray_worker.layers.vocabulary import Vocabulary


class MtpShard(DraftHeadShard):
    def __init__(self, spec: MtpSpec, share: Share) -> None:
        super().__init__(replace(share, model=spec.model))
        width = spec.model.hidden_size
        self.norms = [NormShard(name, spec.model, width) for name in (spec.embedding_norm, spec.hidden_norm)]
        self.projection = whole(share, spec.projection, width, 2 * width)
        self.parts += [*(norm.weight for norm in self.norms), self.projection]

    def load(self, target: Target, vocabulary: Vocabulary) -> "Mtp":
        return Mtp(self, target, vocabulary)


class Mtp(DraftHead):
    def __init__(self, shard: MtpShard, target: Target, vocabulary: Vocabulary) -> None:
        super().__init__(shard, target, vocabulary)
        self._embedding_norm, self._hidden_norm = (norm.load(target) for norm in shard.norms)
        self._projection = target.reader.matrix(shard.projection)
        self._attention = Block(shard.attention, target)

    def _features(self, tapped: list[Tensor], hidden: Tensor) -> Tensor:
        return hidden

    def _attend(
        self, token_ids: Tensor, features: Tensor, caches: Sequence[Cache], batch: Batch
    ) -> tuple[Tensor, Tensor]:
        embedded = self._norm(self._vocabulary.embed(token_ids), self._embedding_norm)
        both = torch.cat((embedded, self._norm(features, self._hidden_norm)), dim=1)
        return self._attention.forward(self._operations.linear(both, self._projection), None, caches, batch)

    def _outputs(self, normed: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self._vocabulary.own_logits(normed), normed
