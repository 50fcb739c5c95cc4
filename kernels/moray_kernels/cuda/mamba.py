"""Launches the convolution, the scan and the state update, and chooses the update's algorithm."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import CONV_HISTORY, DEFERRED_STEPS, STATE_ROW_GROUP, Cache, MambaShape
from moray_kernels.cuda import flashinfer_ssu
from moray_kernels.cuda.card import Card
from moray_kernels.cuda.tuning import Tuner
from moray_kernels.options import KernelError, KernelOptions
from moray_kernels.parameters import Mamba, Recurrence

_STATE_SIZES = (64, 128, 256)
_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128)  # by 128 rows the card is full, and more change nothing
_PENDING = ("pending_x", "pending_b", "pending_steps", "pending_count")


@dataclass(frozen=True)
class Update:
    algorithm: str
    block_rows: int = 0
    settle_first: bool = False
    """Needed when another batch size uses `deferred`."""


def updates_for(shape: MambaShape, options: KernelOptions, has_copy_engine: bool) -> list[Update]:
    """Every way to update `shape` that `options` allow. Refuses a combination that has none."""
    if (
        shape.state_size not in _STATE_SIZES
        or shape.head_size % STATE_ROW_GROUP
        or shape.heads % shape.groups
    ):
        raise KernelError(
            "the GPU kernels need a Mamba state size of 64, 128 or 256 and a head width that is a multiple "
            f"of 16, not {shape.state_size} and {shape.head_size}; use --device cpu"
        )
    wanted = options.ssu_algorithm
    if options.mamba_backend == "flashinfer":
        if wanted != "auto" and (reason := flashinfer_ssu.obstacle(wanted, shape, has_copy_engine)):
            raise KernelError(
                f"FlashInfer's {wanted} SSU cannot run this model: {reason}; "
                f"use --mamba-ssu-algorithm simple, or {wanted} with --mamba-backend moray"
            )
        usable = (
            name
            for name in flashinfer_ssu.ALGORITHMS
            if not flashinfer_ssu.obstacle(name, shape, has_copy_engine)
        )
        updates = [Update(name) for name in usable]
    else:
        row_bytes = shape.state_size * options.state_dtype.itemsize
        block_rows = {
            "simple": (16, 64 if shape.state_size == 64 else 32),
            "vertical": (32, 64, 128),
            "horizontal": (128,),
            "deferred": sorted({max(32, min(128, kib * 1024 // row_bytes)) for kib in (0, 16, 32)}),
        }
        updates = [Update(name, rows) for name, sizes in block_rows.items() for rows in sizes]
    return [update for update in updates if wanted in ("auto", update.algorithm)]


class MambaKernels:
    def __init__(self, card: Card, tuner: Tuner, options: KernelOptions) -> None:
        self._card = card
        self._tuner = tuner
        self._options = options
        self._flashinfer = flashinfer_ssu.FlashInferUpdate(card, options)
        self.updates: dict[MambaShape, dict[int, Update]] = {}
        """For each shape, the update for each batch bucket."""

    def convolve(self, xbc: Tensor, layer: Recurrence, cache: Cache, batch: Batch) -> Tensor:
        out = xbc.new_empty(xbc.shape)
        rows = batch.slots, batch.prefill_rows
        self._card.run("convolve", xbc, out, cache["conv"], layer.conv_weight, layer.conv_bias, *rows)
        return out

    def ssm(self, xbc: Tensor, dt: Tensor, layer: Mamba, cache: Cache, batch: Batch) -> Tensor:
        shape = layer.shape
        y = xbc.new_empty((len(xbc), shape.width))
        updates = self.choose(shape)
        if batch.decode_rows:
            size = next((size for size in _BUCKETS if batch.decode_rows <= size), _BUCKETS[-1])
            self._update(updates[size], xbc, dt, y, layer, cache, batch)
        if batch.prefill_rows is not None:
            recurrence, rows = self._arguments(xbc, dt, y, layer, cache, batch)
            if self._options.may_defer:
                self._card.run(
                    "settle", *recurrence, *rows, batch.prefill_rows, *(cache[n] for n in _PENDING)
                )
            limits = self._card.multiprocessors, self._card.shared_bytes()
            self._card.run("scan", *recurrence, batch.prefill_rows, *limits)
        return y

    def describe(self) -> str:
        """Such as `deferred`, or `simple up to 4 rows, then deferred`."""
        updates = next(iter(self.updates.values()))
        runs = [
            (name, max(sizes)) for name, sizes in itertools.groupby(updates, lambda n: updates[n].algorithm)
        ]
        return "".join(f"{name} up to batch {size}, then " for name, size in runs[:-1]) + runs[-1][0]

    def choose(self, shape: MambaShape) -> dict[int, Update]:
        if shape in self.updates:
            return self.updates[shape]
        updates = updates_for(shape, self._options, self._card.has_copy_engine)
        plain = [update for update in updates if update.algorithm != "deferred"]
        if 0 < len(plain) < len(updates):
            updates += [Update(update.algorithm, update.block_rows, settle_first=True) for update in plain]
        times = {size: self._times(shape, updates, size) for size in _BUCKETS}
        # Deferring anywhere makes the other algorithms settle first, so the two families are compared whole.
        families = [plain, [update for update in updates if update not in plain]]
        plans = [
            {size: min(family, key=times[size].__getitem__) for size in _BUCKETS}
            for family in families
            if family
        ]
        self.updates[shape] = min(plans, key=lambda plan: sum(times[size][plan[size]] for size in _BUCKETS))
        return self.updates[shape]

    def _times(self, shape: MambaShape, updates: list[Update], rows: int) -> dict[Update, float]:
        options = self._options
        state = f"{options.state_dtype} {options.rounding_rounds} {shape}"
        key = f"ssu {options.mamba_backend} {options.ssu_algorithm} {state} {rows}"
        times = self._tuner.times(key, [repr(u) for u in updates], lambda: self._trials(shape, updates, rows))
        return {update: times[repr(update)] for update in updates}

    def _trials(self, shape: MambaShape, updates: list[Update], rows: int) -> dict[str, Callable[[], None]]:
        device, generator = self._card.device, torch.Generator(self._card.device)

        def random(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.rand(size, dtype=dtype, device=device, generator=generator)

        layer = Mamba(
            shape=shape,
            conv_weight=random(shape.conv_channels, CONV_HISTORY + 1),
            conv_bias=random(shape.conv_channels),
            decay_rate=-random(shape.heads),
            skip=random(shape.heads),
            dt_bias=random(shape.heads),
        )
        # A trial is a whole write cycle. Small batches take turns among slots, so that L2 holds no state.
        turns = min(DEFERRED_STEPS, _BUCKETS[-1] // rows)
        cache = shape.cache_layout(self._options).allocate(turns * rows + 1, device)
        cache["state"].normal_(generator=generator)
        pages = torch.zeros((1, 1), device=device)
        batches = [
            Batch.from_rows([(turn * rows + n + 1, 1) for n in range(rows)], [], pages)
            for turn in range(turns)
        ]
        xbc, dt, y = (
            random(rows, n, dtype=torch.bfloat16) for n in (shape.conv_channels, shape.heads, shape.width)
        )

        def cycle(update: Update, cache: Cache) -> None:
            for step in range(DEFERRED_STEPS):
                self._update(update, xbc, dt, y, layer, cache, batches[step % turns])

        def cache_for(update: Update) -> Cache:
            if update.algorithm != "deferred":
                return cache
            counts = cache["pending_count"].clone()
            for turn, slots in enumerate(counts[1:].chunk(turns)):
                slots.fill_(turn * DEFERRED_STEPS // turns)  # so that one step of every trial writes
            return cache | {"pending_count": counts}

        return {repr(update): functools.partial(cycle, update, cache_for(update)) for update in updates}

    def _arguments(
        self, xbc: Tensor, dt: Tensor, y: Tensor, layer: Mamba, cache: Cache, batch: Batch
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        rounding = (self._options.rounding_rounds, layer.layer, layer.first_head)
        return (
            (xbc, dt, y, cache["state"], layer.decay_rate, layer.skip, layer.dt_bias, layer.shape.groups),
            (batch.slots, batch.positions, batch.decode_rows, *rounding),
        )

    def _update(
        self, update: Update, xbc: Tensor, dt: Tensor, y: Tensor, layer: Mamba, cache: Cache, batch: Batch
    ) -> None:
        if self._options.mamba_backend == "flashinfer":
            n = batch.decode_rows
            self._flashinfer(update.algorithm, xbc[:n], dt[:n], y[:n], layer, cache["state"], batch.slots[:n])
            return
        recurrence, rows = self._arguments(xbc, dt, y, layer, cache, batch)
        if update.settle_first:
            self._card.run("settle", *recurrence, *rows, None, *(cache[name] for name in _PENDING))
        pending = [cache[name] for name in _PENDING] if update.algorithm == "deferred" else []
        self._card.run(f"ssu_{update.algorithm}", *recurrence, *rows, update.block_rows, *pending)
