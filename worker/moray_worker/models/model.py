"""One rank's model. `forward` and `logits` never wait for the device, so CUDA graphs can capture them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from moray_kernels import Batch, Cache, Operations
from moray_worker.layers.block import Block
from moray_worker.layers.spec import ModelSpec
from moray_worker.layers.vocabulary import Vocabulary


@dataclass(frozen=True)
class Caches:
    blocks: list[list[Cache]]
    slot_tensors: list[Tensor]
    """Every tensor whose first index is a slot."""
    page_tensors: list[Tensor]
    """Every tensor whose first index is a page."""


@dataclass(frozen=True, kw_only=True)
class Model:
    spec: ModelSpec
    operations: Operations
    vocabulary: Vocabulary
    blocks: Sequence[Block]
    final_norm: Tensor
    weight_bytes: int
    """On this rank."""
    slot_bytes: int
    """On the rank where it is largest, as is `page_bytes`."""
    page_bytes: int

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size

    @property
    def padded_vocab_size(self) -> int:
        return self.vocabulary.padded_size

    @property
    def hidden_size(self) -> int:
        return self.spec.hidden_size

    def allocate_caches(self, slots: int, pages: int) -> Caches:
        caches = Caches([], [], [])
        for block in self.blocks:
            caches.blocks.append([])
            for layout in block.cache_layouts():
                cache = layout.allocate(pages if layout.paged else slots, self.operations.device)
                caches.blocks[-1].append(cache)
                (caches.page_tensors if layout.paged else caches.slot_tensors).extend(cache.values())
        return caches

    def forward(self, token_ids: Tensor, batch: Batch, caches: Caches) -> Tensor:
        """`[tokens, hidden_size]`, after the final norm."""
        update, residual = self.vocabulary.embed(token_ids), None
        for block, own_caches in zip(self.blocks, caches.blocks, strict=True):
            update, residual = block.forward(update, residual, own_caches, batch)
        return self.operations.add_rms_norm(update, residual, self.final_norm, self.spec.norm_epsilon)[0]

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """float32 `[rows, vocab_size]`: the first columns of `out`, which is `[rows, padded_vocab_size]`."""
        return self.vocabulary.logits(hidden, out)[:, : self.vocab_size]
