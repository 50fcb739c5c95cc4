"""One rank's model. `forward` and `logits` never wait for the device, so CUDA graphs can capture them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moray_kernels import Batch, Cache, CacheShape, KernelOptions, NormShape, Operations, ProductShape, Shape
from moray_worker.checkpoint.joins import Join
from moray_worker.checkpoint.reader import Part, held_bytes, reads_of
from moray_worker.checkpoint.source import Read
from moray_worker.checkpoint.table import table_bytes
from moray_worker.describe.spec import Eagle3Spec, ModelSpec, MtpSpec
from moray_worker.layers.block import Block, BlockShard
from moray_worker.layers.caches import allocate_stacked
from moray_worker.layers.collectives import Group
from moray_worker.layers.draft_head import DraftHead, DraftHeadShard
from moray_worker.layers.eagle3 import Eagle3Shard
from moray_worker.layers.kind import Cost
from moray_worker.layers.mtp import MtpShard
from moray_worker.layers.norm import NormShard
from moray_worker.layers.sharding import Share
from moray_worker.layers.vocabulary import Vocabulary, VocabularyShard


class ModelShard:
    """One rank's part of a model, as data: which slices it reads, and how it joins them. Needs no weights."""

    def __init__(self, share: Share, drafter: MtpSpec | Eagle3Spec | None = None) -> None:
        self.spec = spec = share.model
        self.blocks = [BlockShard(each, replace(share, block=i)) for i, each in enumerate(spec.blocks)]
        self.vocabulary = VocabularyShard(share)
        self.final_norm = NormShard(spec.final_norm, spec, spec.hidden_size, spec.final_norm_multiplier)
        self.drafter: DraftHeadShard | None = None
        if drafter:
            self.drafter = (
                MtpShard(drafter, share) if isinstance(drafter, MtpSpec) else Eagle3Shard(drafter, share)
            )

    def reads(self) -> list[Read]:
        return [read for part in (*self._tables(), *self._parts()) for read in reads_of(part)]

    def cache_shapes(self) -> list[CacheShape]:
        return [branch.shape for block in self.blocks for branch in block.body.branches]

    def shapes(self) -> list[Shape]:
        """All that a backend must be able to run."""
        matrices = (part.result_shape for part in self._parts() if not isinstance(part, Read))
        products = (ProductShape(rows, depth) for _, rows, depth in matrices)
        others = (shape for block in self.blocks for shape in block.body.shapes)
        return [*self.cache_shapes(), *others, NormShape(self.spec.hidden_size), *products]

    def weight_bytes(self, dtype: torch.dtype, *, on_gpu: bool = True) -> int:
        """What this rank will hold, with plain matrices in `dtype`."""
        tables = sum(table_bytes(each, dtype) for each in self._tables())
        return tables + sum(held_bytes(part, dtype, on_gpu=on_gpu) for part in self._parts())

    def cache_bytes(self, options: KernelOptions, *, paged: bool) -> int:
        """Of one page, or of one slot."""
        layouts = [shape.cache_layout(options) for shape in self.cache_shapes()]
        layouts += self.drafter.cache_layouts(options) if self.drafter else []
        return sum(layout.entry_bytes for layout in layouts if layout.paged == paged)

    def _tables(self) -> Iterator[Join]:
        return filter(None, (self.vocabulary.embedding, self.drafter.embedding if self.drafter else None))

    def _parts(self) -> Iterator[Part]:
        """All but the embeddings."""
        in_blocks = (part for block in self.blocks for part in (block.norm.weight, *block.body.parts))
        in_drafter = self.drafter.parts if self.drafter else ()
        return filter(None, (self.vocabulary.head, *in_blocks, self.final_norm.weight, *in_drafter))


@dataclass(frozen=True)
class Caches:
    blocks: list[list[Cache]]
    drafter: list[Cache]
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
    group: Group
    vocabulary: Vocabulary
    blocks: Sequence[Block]
    final_norm: Tensor
    weight_bytes: int
    """On this rank."""
    slot_bytes: int
    """On the rank where it is largest, as is `page_bytes`."""
    page_bytes: int
    drafter: DraftHead | None = None

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.spec.hidden_size

    def allocate_caches(self, slots: int, pages: int) -> Caches:
        of_drafter = self.drafter.cache_layouts if self.drafter else []
        layouts = [layout for block in self.blocks for layout in block.cache_layouts] + of_drafter
        device = self.operations.device
        fixed, slot_stacks = allocate_stacked([each for each in layouts if not each.paged], slots, device)
        paged, page_stacks = allocate_stacked([each for each in layouts if each.paged], pages, device)
        unused = {False: iter(fixed), True: iter(paged)}
        return Caches(
            blocks=[[next(unused[each.paged]) for each in block.cache_layouts] for block in self.blocks],
            drafter=[next(unused[each.paged]) for each in of_drafter],
            slot_tensors=[tensor for cache in fixed for tensor in cache.values()],
            page_tensors=[tensor for cache in paged for tensor in cache.values()],
            slot_stacks=slot_stacks,
            page_stacks=page_stacks,
        )

    def costs(self, rows: int, context: int, is_greedy: bool = False) -> Iterator[Cost]:
        """Of one decode step on this rank."""
        for block in self.blocks:
            yield from block.body.costs(rows, context)
        yield from self.vocabulary.costs(rows, is_greedy)

    def forward(
        self, token_ids: Tensor, batch: Batch, caches: Caches, wanted: Tensor | None = None
    ) -> Tensor:
        """`[tokens, hidden_size]` after the final norm, or only the rows that `wanted` lists."""
        if self.drafter:
            hidden = self._forward_with(self.drafter, token_ids, batch, caches)
            return hidden if wanted is None else hidden.index_select(0, wanted)
        update, residual = self.vocabulary.embed_for_block(token_ids)
        # Past the last cache, no token affects another, so the blocks there need only the wanted ones.
        last_cached = max((index for index, own in enumerate(caches.blocks) if own), default=0)
        for index, (block, own_caches) in enumerate(zip(self.blocks, caches.blocks, strict=True)):
            update, residual = block.forward(update, residual, own_caches, batch)
            if index == last_cached and wanted is not None:
                update, residual = update.index_select(0, wanted), residual.index_select(0, wanted)
                if not len(wanted):
                    return update
        return self._finish(update, residual)[0]

    def _finish(self, update: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        epsilon = self.spec.norm_epsilon
        return self.group.add_rms_norm(self.operations, update, residual, self.final_norm, epsilon)

    def _forward_with(self, drafter: DraftHead, token_ids: Tensor, batch: Batch, caches: Caches) -> Tensor:
        """A draft head follows every token, so no block can leave any out."""
        (update, residual), tapped = self.vocabulary.embed_for_block(token_ids), {}
        for index, (block, own_caches) in enumerate(zip(self.blocks, caches.blocks, strict=True)):
            update, residual = block.forward(update, residual, own_caches, batch)
            if index in drafter.taps:
                tapped[index] = residual.clone()  # It is now this block's input, and may be overwritten.
        hidden, tapped[len(self.blocks)] = self._finish(update, residual)
        drafter.follow(token_ids, [tapped[index] for index in drafter.taps], hidden, caches.drafter, batch)
        return hidden
