"""Launches attention: decode rows in one kernel, then prefill rows."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import PAGE_TOKENS, AttentionShape, Cache
from moray_kernels.cuda.card import Card
from moray_kernels.cuda.contest import Contest
from moray_kernels.options import KernelError, KernelOptions
from moray_kernels.parameters import Attention

_RESIDENT_BLOCKS = 3  # on a multiprocessor; sequences are split until the card is about full
_MOST_SPLITS = 32
_GPCS = 8  # the most on a Hopper card; a cluster's blocks must share one
_LONGEST_SPLIT = 512  # pages, as in decode.cu
_SHORTEST_SPLIT = 8
_INVARIANT_SPLIT, _MOST_INVARIANT_SPLITS = 16, 16
_COUNTERS = 1 << 16
_INVARIANT_COUNTERS = 1 << 21  # With batch invariance, a large step cannot give up its splits.
_STRIP_ELEMENTS, _STRIPS_AT_ONCE = 128, 16  # as in decode_warp.cuh
_PARTS_A_BLOCK, _MOST_QUERIES = 2, {64: 192, 128: 192, 256: 128}  # as in prefill_schedule.cuh and the plans
_NO_END = 1 << 30
FIRST_FP8_POSITION = 1024
"""Over an FP8 cache, prefill from here on uses Hopper's FP8 tensor cores. Earlier tokens gain little."""


class Splits(NamedTuple):
    """How a decode row's pages are shared among blocks."""

    warps: int
    cluster_blocks: int
    wanted_clusters: int
    most_clusters: int
    """What a very long sequence can get."""
    groups: int = 1
    """Of 16 strips, whose warps share each page."""
    invariant_pages: int = 0
    """If set, a block has at least so many, and the splits follow from the row's position alone."""


def check_shape(shape: AttentionShape) -> None:
    if shape.head_size not in (64, 128, 256) or shape.heads % shape.kv_heads:
        raise KernelError(
            f"the GPU kernels need attention heads of 64, 128 or 256, not {shape.head_size}; use --device cpu"
        )


def _rotation(layer: Attention) -> tuple[Tensor | None, float]:
    return (layer.rope.frequencies, float(layer.rope.magnitude)) if layer.rope else (None, 1.0)


def _norms(layer: Attention) -> tuple[Tensor | None, Tensor | None, float]:
    norms = layer.norms
    return (norms.query, norms.key, float(norms.epsilon)) if norms else (None, None, 0.0)


def _strips(shape: AttentionShape, width: int) -> int:
    """Of a decode row, which takes a wide head in parts."""
    return width * shape.heads * math.ceil(shape.head_size / _STRIP_ELEMENTS)


class AttentionKernels:
    def __init__(self, card: Card, options: KernelOptions, contest: Contest) -> None:
        self._contest = contest
        self._card, self._drafts, self._invariant = card, options.drafts, options.batch_invariant
        self._may_round = card.is_hopper and options.fp8_kv_cache and options.fp8_activations
        self._largest_cluster = 1 if not card.is_hopper else 16 if card.multiprocessors >= 16 * _GPCS else 8
        self._last_keys = 0  # The address of the cache that the last decode wrote.
        # Blocks count on these, and every launch leaves them at zero.
        counters = _INVARIANT_COUNTERS if self._invariant else _COUNTERS
        self._counters = torch.zeros(counters, dtype=torch.int32, device=card.device)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Attention,
        cache: Cache,
        batch: Batch,
        out: Tensor,
        gate: Tensor | None,
    ) -> None:
        if batch.decode_rows:
            self.decode(q, layer, cache, batch, out, k, v, gate)
        if batch.prefill_rows is not None:
            self.prefill(q, k, v, layer, cache, batch, out, gate)

    def decode(
        self,
        q: Tensor,
        layer: Attention,
        cache: Cache,
        batch: Batch,
        out: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> None:
        """Without `k` and `v`, it attends to the cache as it is, and applies no norm or RoPE."""
        if k is None:
            layer = dataclasses.replace(layer, rope=None, norms=None)
        shape, rows, width = layer.shape, batch.decode_rows, batch.width
        splits = self._splits(shape, rows, width, batch.page_table.shape[1])
        floats = (
            rows * splits.most_clusters * (width * shape.heads * shape.head_size + 2 * _strips(shape, width))
        )
        workspace = q.new_empty(floats, dtype=torch.float32) if splits.most_clusters > 1 else None
        follows_itself = self._last_keys == cache["keys"].data_ptr()
        self._last_keys = cache["keys"].data_ptr()
        self._card.run(
            "decode_attention",
            *(q, k, v, gate, out, cache["keys"], cache["values"], shape.window or 0, self._drafts),
            *(batch.page_table, batch.slots, batch.positions, rows, width),
            *(*_norms(layer), *_rotation(layer)),
            *(layer.sinks, float(shape.scale), shape.skips_first, follows_itself),
            *(*splits, workspace, self._counters),
        )

    def prefill(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Attention,
        cache: Cache,
        batch: Batch,
        out: Tensor,
        gate: Tensor | None,
    ) -> None:
        shape, pages = layer.shape, (cache["keys"], cache["values"])
        if len(q) != len(k):
            raise KernelError(f"q has {len(q)} tokens, but k has {len(k)}")
        query_norm, key_norm, epsilon = _norms(layer)
        rope = layer.rope
        turns = q.new_empty((len(q), 2 * len(rope.frequencies)), dtype=torch.float32) if rope else None
        assert batch.prefill_rows is not None
        window, tables = shape.window or 0, (batch.page_table, batch.prefill_rows)
        writing = (k, v, *pages, window, self._drafts, *tables)
        self._card.run("append", *writing, key_norm, epsilon, *_rotation(layer), turns)
        if window:
            a_row = math.ceil(window / PAGE_TOKENS) + 2  # as in cache.cuh
            count = len(q) // PAGE_TOKENS + len(batch.prefill_rows) * a_row
            size = (count, shape.kv_heads, PAGE_TOKENS, shape.head_size)
            pages = q.new_empty(size), q.new_empty(size)
            self._card.run("unroll_rings", *writing, *pages, self._invariant)

        blocks, longest = self._card.multiprocessors, batch.page_table.shape[1] * PAGE_TOKENS
        floats = _PARTS_A_BLOCK * blocks * _MOST_QUERIES[shape.head_size] * (shape.head_size + 8)
        parts = None if window or self._invariant else q.new_empty(floats, dtype=torch.float32)
        arguments = (
            *(q, gate, out, *pages, window, *tables, query_norm, epsilon, turns, layer.sinks),
            *(float(shape.scale), shape.skips_first, self._invariant, parts, self._counters, blocks),
        )
        in_fp8 = self._may_round and not window and longest > FIRST_FP8_POSITION
        self._card.run("prefill_attention", *arguments, 0, FIRST_FP8_POSITION if in_fp8 else _NO_END)
        if in_fp8:
            self._card.run("prefill_attention_in_fp8", *arguments, FIRST_FP8_POSITION, _NO_END)

    def _groups(self, sets_of_keys: int, runs: int) -> int:
        """Sharing pages makes for fewer blocks, so it waits until there are enough for the card."""
        enough = (
            n for n in (4, 2) if n < 2 * runs and 4 * sets_of_keys * runs >= n * self._card.multiprocessors
        )
        return next(enough, 1) if self._card.is_hopper else 1

    def _invariant_splits(self, unsplit: int, pages: int) -> Splits:
        """A cluster merges the same splits sooner than lone blocks do, but its idle blocks must stay."""
        # Two more pages allow for a row's rounding in decode_share.cuh.
        most = min(_MOST_INVARIANT_SPLITS, math.ceil((pages + 2) / _INVARIANT_SPLIT))
        blocks = 1 << (most - 1).bit_length()
        if blocks <= self._largest_cluster and unsplit * blocks <= 2 * self._card.multiprocessors:
            return Splits(4, blocks, 1, 1, invariant_pages=_INVARIANT_SPLIT)
        return Splits(4, 1, 1, most, invariant_pages=_INVARIANT_SPLIT)

    def _splits(self, shape: AttentionShape, rows: int, width: int, most_pages: int) -> Splits:
        pages = math.ceil((shape.window + width - 1) / PAGE_TOKENS) if shape.window else most_pages
        runs = math.ceil(_strips(shape, width) / shape.kv_heads / _STRIPS_AT_ONCE)
        if self._invariant:
            return self._invariant_splits(rows * shape.kv_heads * runs, pages)
        groups = self._groups(rows * shape.kv_heads, runs)
        unsplit = rows * shape.kv_heads * math.ceil(runs / groups)
        resident = (_RESIDENT_BLOCKS - (groups > 1)) * self._card.multiprocessors
        wanted = max(1, resident // unsplit)
        if resident < unsplit < 1.5 * resident:
            wanted = 2  # or the second wave would be mostly empty
        wanted = min(wanted, _MOST_SPLITS, math.ceil(pages / _SHORTEST_SPLIT))
        blocks = min(self._largest_cluster, 1 << wanted.bit_length() - 1)
        # Large clusters cannot fill every corner of the card, which matters more the longer the rows are.
        if groups > 1 or (pages > _LONGEST_SPLIT and wanted < self._largest_cluster):
            blocks = min(blocks, 2)
        elif blocks > 2 and 6 * unsplit * blocks > 5 * resident:
            blocks = wanted = blocks // 2
        most = max(wanted, min(4, math.ceil(pages / _LONGEST_SPLIT)))
        if unsplit * blocks > _COUNTERS:
            return Splits(4, blocks, 1, 1, groups)
        roomy = self._card.is_hopper and groups == 1 and unsplit * most <= self._card.multiprocessors // 2
        # With most of the card to spare only latency counts. Eight warps have fewer pages each, but four can
        # start beside the kernel before.
        warps = self._contest.choose_within(("attention", shape, rows, width), (8, 4)) if roomy else 4
        return Splits(warps, blocks, wanted // blocks, most // blocks, groups)
