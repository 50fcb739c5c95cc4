"""One rank's model. `forward` and `logits` never wait for the device, so CUDA graphs can capture them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from moray_kernels import Batch, Cache, Operations
from moray_worker.describe.spec import ModelSpec
from moray_worker.layers.block import Block
from moray_worker.layers.costs import Cost
from moray_worker.layers.stacks import allocate_stacked
from moray_worker.layers.vocabulary import Vocabulary


@dataclass(frozen=True)
class Caches:
    blocks: list[list[Cache]]
    slot_tensors: list[Tensor]
    """Every tensor whose first index is a slot."""
    page_tensors: list[Tensor]
    """Every tensor whose first index is a page."""
    slot_stacks: list[Tensor]
    """The memory of `slot_tensors` in a few pieces, each `[tensors, slots, bytes]`."""
    page_stacks: list[Tensor]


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
    def hidden_size(self) -> int:
        return self.spec.hidden_size

    def allocate_caches(self, slots: int, pages: int) -> Caches:
        layouts = [layout for block in self.blocks for layout in block.cache_layouts()]
        device = self.operations.device
        fixed, slot_stacks = allocate_stacked([each for each in layouts if not each.paged], slots, device)
        paged, page_stacks = allocate_stacked([each for each in layouts if each.paged], pages, device)
        unused = {False: iter(fixed), True: iter(paged)}
        return Caches(
            blocks=[[next(unused[each.paged]) for each in block.cache_layouts()] for block in self.blocks],
            slot_tensors=[tensor for cache in fixed for tensor in cache.values()],
            page_tensors=[tensor for cache in paged for tensor in cache.values()],
            slot_stacks=slot_stacks,
            page_stacks=page_stacks,
        )

    def costs(self, rows: int, context: int) -> Iterator[Cost]:
        """Of one decode step on this rank."""
        for block in self.blocks:
            yield from block.costs(rows, context)
        yield from self.vocabulary.costs(rows)

    def forward(
        self, token_ids: Tensor, batch: Batch, caches: Caches, wanted: Tensor | None = None
    ) -> Tensor:
        """`[tokens, hidden_size]` after the final norm, or only the rows that `wanted` lists."""
        update, residual = self.vocabulary.embed(token_ids), None
        # Past the last cache, no token affects another, so the blocks there need only the wanted ones.
        last_cached = max((index for index, own in enumerate(caches.blocks) if own), default=0)
        for index, (block, own_caches) in enumerate(zip(self.blocks, caches.blocks, strict=True)):
            update, residual = block.forward(update, residual, own_caches, batch)
            if index == last_cached and wanted is not None:
                update, residual = update.index_select(0, wanted), residual.index_select(0, wanted)
                if not len(wanted):
                    return update
        return self.operations.add_rms_norm(update, residual, self.final_norm, self.spec.norm_epsilon)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 `[rows, vocab_size]`, gathered from every rank."""
        return self.vocabulary.logits(hidden)[:, : self.vocab_size]
