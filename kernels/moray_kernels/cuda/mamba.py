"""Launches Mamba-2's scan and state update."""

from typing import Any

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import STATE_ROW_GROUP, Cache, MambaShape
from moray_kernels.cuda import flashinfer_ssu
from moray_kernels.cuda.card import Card
from moray_kernels.cuda.recurrence import PENDING, RecurrentKernels, Update
from moray_kernels.cuda.tuning import Tuner
from moray_kernels.options import KernelError, KernelOptions
from moray_kernels.parameters import Mamba

_STATE_SIZES = (64, 128, 256)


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


class MambaKernels(RecurrentKernels[MambaShape, Mamba]):
    def __init__(self, card: Card, tuner: Tuner, options: KernelOptions) -> None:
        super().__init__(card, tuner, options)
        self._flashinfer = flashinfer_ssu.FlashInferUpdate(card, options)

    def _ways(self, shape: MambaShape) -> list[Update]:
        return updates_for(shape, self._options, self._card.has_copy_engine)

    def _trial_layer(self, shape: MambaShape, **tensors: Any) -> tuple[Mamba, int]:
        return Mamba(shape=shape, skip=torch.ones_like(tensors["dt_bias"]), **tensors), shape.heads

    def _update(
        self, update: Update, xbc: Tensor, dt: Tensor, y: Tensor, layer: Mamba, cache: Cache, batch: Batch
    ) -> None:
        if self._options.mamba_backend == "flashinfer":
            n = batch.decode_rows
            self._flashinfer(update.algorithm, xbc[:n], dt[:n], y[:n], layer, cache["state"], batch.slots)
            return
        arguments = *_recurrence(xbc, dt, y, layer, cache), *self._rows(layer, batch)
        if update.settle_first:
            self._card.run("settle", *arguments, None, *(cache[name] for name in PENDING))
        pending = [cache[name] for name in PENDING] if update.algorithm == "deferred" else []
        self._card.run(f"ssu_{update.algorithm}", *arguments, update.block_rows, *pending)

    def _scan(self, xbc: Tensor, dt: Tensor, y: Tensor, layer: Mamba, cache: Cache, batch: Batch) -> None:
        card, recurrence = self._card, _recurrence(xbc, dt, y, layer, cache)
        if self._options.may_defer:
            pending = (cache[name] for name in PENDING)
            card.run("settle", *recurrence, *self._rows(layer, batch), batch.prefill_rows, *pending)
        card.run("scan", *recurrence, batch.prefill_rows, card.multiprocessors, card.shared_bytes())


def _recurrence(xbc: Tensor, dt: Tensor, y: Tensor, layer: Mamba, cache: Cache) -> tuple[Any, ...]:
    return xbc, dt, y, cache["state"], layer.decay_rate, layer.skip, layer.dt_bias, layer.shape.groups
