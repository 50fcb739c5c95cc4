"""Attention for prefill rows, on FlashInfer."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import PAGE_TOKENS, AttentionShape, Cache
from moray_kernels.cuda.card import Card
from moray_kernels.options import KernelError, KernelOptions
from moray_kernels.parameters import Attention

_WORKSPACE_BYTES = 192 << 20


@dataclass(frozen=True)
class _Plan:
    wrapper: Any
    first_pages: Tensor
    """On the device: where each row's pages start in the list of all rows' pages."""
    pages: int


def _pinned(values: list[int]) -> Tensor:
    # From pageable memory a copy could wait for the step before, and the GPU would then wait for the host.
    return torch.tensor(values, dtype=torch.int32, pin_memory=True)


class PrefillAttention:
    def __init__(self, card: Card, options: KernelOptions) -> None:
        self._card = card
        self._options = options
        self._wrappers: dict[AttentionShape, Any] = {}
        self._workspace: Tensor | None = None

    def backend(self, shape: AttentionShape) -> str:
        """FlashAttention 3 is slower on short windows, and takes FP8 keys only with FP8 queries."""
        return "fa3" if self._card.is_hopper and not (shape.window or self._options.fp8_kv_cache) else "fa2"

    def compile(self, shape: AttentionShape) -> None:
        """Planning is what makes FlashInfer compile."""
        with torch.cuda.device(self._card.device):
            page_table = torch.zeros((1, 1), dtype=torch.int32, device=self._card.device)
            self._plan(shape, Batch.from_rows([], [(0, 0, 1)], page_table))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Attention, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        """A full layer's new keys and values are in its pages already; a window layer's are stored here."""
        shape = layer.shape
        if shape not in batch.plans:
            batch.plans[shape] = self._plan(shape, batch)
        plan: _Plan = batch.plans[shape]
        pages = cache["keys"], cache["values"]
        if shape.window:
            rings = pages
            size = (plan.pages, shape.kv_heads, PAGE_TOKENS, shape.head_size)
            pages = q.new_empty(size), q.new_empty(size)
            tables = (batch.page_table, batch.prefill_table, plan.first_pages)
            self._card.run("unroll_rings", k, v, *rings, shape.window, *tables, *pages)

        q, out = q[batch.decode_rows :], out[batch.decode_rows :]
        attended = out if out.is_contiguous() or self.backend(shape) == "fa3" else out.new_empty(out.shape)
        heads = (shape.heads, shape.head_size)
        # Sinks are applied afterwards: FlashInfer has paths that accept them and ignore them.
        result = plan.wrapper.run(
            q.unflatten(1, heads), pages, out=attended.unflatten(1, heads), return_lse=layer.sinks is not None
        )
        if layer.sinks is not None:
            self._card.run("apply_sinks", attended, result[1], layer.sinks, out)
        elif attended is not out:
            out.copy_(attended)

    def _kv_dtype(self, shape: AttentionShape) -> torch.dtype:
        return self._options.dtype if shape.window else self._options.kv_dtype

    def _wrapper(self, shape: AttentionShape) -> Any:
        if shape not in self._wrappers:
            try:
                from flashinfer import BatchPrefillWithPagedKVCacheWrapper
            except ImportError as error:
                raise KernelError(
                    "attention on a GPU needs the cuda extra: pip install 'moray-serve[cuda]'"
                ) from error
            if self._workspace is None:
                self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self._card.device)
            self._wrappers[shape] = BatchPrefillWithPagedKVCacheWrapper(
                self._workspace, "HND", backend=self.backend(shape)
            )
        return self._wrappers[shape]

    def _plan(self, shape: AttentionShape, batch: Batch) -> _Plan:
        rows = batch.prefill_rows
        lengths = [
            row.length + (min(row.position, shape.window - 1) if shape.window else row.position)
            for row in rows
        ]
        counts = [math.ceil(length / PAGE_TOKENS) for length in lengths]
        first_pages = _pinned([0, *itertools.accumulate(counts)])
        if shape.window:
            pages = torch.arange(sum(counts), dtype=torch.int32, device=self._card.device)
        else:
            pages = torch.cat(
                [batch.page_table[row.slot, :count] for row, count in zip(rows, counts, strict=True)]
            )
        wrapper = self._wrapper(shape)
        wrapper.plan(
            _pinned([0, *itertools.accumulate(row.length for row in rows)]),
            first_pages,
            pages,
            _pinned([(length - 1) % PAGE_TOKENS + 1 for length in lengths]),
            *(shape.heads, shape.kv_heads, shape.head_size, PAGE_TOKENS),
            causal=True,
            sm_scale=shape.scale,
            window_left=shape.window - 1 if shape.window else -1,
            q_data_type=self._options.dtype,
            kv_data_type=self._kv_dtype(shape),
        )
        return _Plan(wrapper, first_pages.to(self._card.device, non_blocking=True), sum(counts))
