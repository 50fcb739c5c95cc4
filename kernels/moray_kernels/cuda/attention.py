"""Launches attention: the cache write, then decode rows, then prefill rows."""

import math

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import PAGE_TOKENS, AttentionShape, Cache
from moray_kernels.cuda.card import Card
from moray_kernels.cuda.prefill_attention import PrefillAttention
from moray_kernels.options import KernelError, KernelOptions
from moray_kernels.parameters import Attention

_RESIDENT_BLOCKS = 3  # on a multiprocessor; sequences are split until the card is about full
_MOST_SPLITS = 32
_LONGEST_SPLIT = 512  # pages, as in decode.cu
_SHORTEST_SPLIT = 8


def check_shape(shape: AttentionShape) -> None:
    if shape.head_size not in (64, 128) or shape.heads % shape.kv_heads:
        raise KernelError(
            f"the GPU kernels need attention heads of 64 or 128, not {shape.head_size}; use --device cpu"
        )


def _locations(shape: AttentionShape, cache: Cache, batch: Batch) -> tuple[Tensor | int, ...]:
    return cache["keys"], cache["values"], shape.window or 0, batch.page_table, batch.slots, batch.positions


class AttentionKernels:
    def __init__(self, card: Card, options: KernelOptions) -> None:
        self._card = card
        self.prefill = PrefillAttention(card, options)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Attention, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        shape, rope = layer.shape, layer.rope
        # A prefill row must see its ring before the ring moves on, so those tokens are stored later.
        stored = batch.decode_rows if shape.window else len(q)
        turning = (rope.frequencies, float(rope.magnitude)) if rope else (None, 1.0)
        self._card.run("append", q, k, v, *_locations(shape, cache, batch), stored, *turning)
        if batch.decode_rows:
            self.decode(q, layer, cache, batch, out)
        if batch.prefill_rows:
            self.prefill.attend(q, k, v, layer, cache, batch, out)

    def decode(self, q: Tensor, layer: Attention, cache: Cache, batch: Batch, out: Tensor) -> None:
        shape, rows = layer.shape, batch.decode_rows
        wanted, most = self._splits(shape, rows, batch.page_table.shape[1])
        floats = rows * shape.heads * most * (shape.head_size + 2)
        workspace = q.new_empty(floats, dtype=torch.float32) if most > 1 else None
        self._card.run(
            "decode_attention",
            *(q, out, *_locations(shape, cache, batch), rows, layer.sinks, float(shape.scale)),
            *(wanted, most, workspace),
        )

    def _splits(self, shape: AttentionShape, rows: int, most_pages: int) -> tuple[int, int]:
        """How many blocks a sequence usually gets, and how many a very long one can."""
        pages = math.ceil(shape.window / PAGE_TOKENS) if shape.window else most_pages
        wanted = max(1, _RESIDENT_BLOCKS * self._card.multiprocessors // (rows * shape.kv_heads))
        wanted = min(wanted, _MOST_SPLITS, math.ceil(pages / _SHORTEST_SPLIT))
        return wanted, max(wanted, min(4, math.ceil(pages / _LONGEST_SPLIT)))
