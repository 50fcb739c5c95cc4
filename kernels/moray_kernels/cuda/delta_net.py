"""Launches Gated DeltaNet's scan and state update."""

from typing import Any

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import Cache, DeltaNetShape
from moray_kernels.cuda.recurrence import PENDING, RecurrentKernels, Update
from moray_kernels.options import KernelOptions
from moray_kernels.parameters import DeltaNet

HEAD_SIZE = 128
"""Of keys and of values, as in every published model."""


def delta_updates(options: KernelOptions) -> list[Update]:
    """There is one kernel that writes every step, so every algorithm but `deferred` means `simple`."""
    names = ["simple"] * (options.ssu_algorithm != "deferred") + ["deferred"] * options.may_defer
    return [Update(name, block_rows) for name in names for block_rows in (16, 32, 64)]


class DeltaNetKernels(RecurrentKernels[DeltaNetShape, DeltaNet]):
    def _ways(self, shape: DeltaNetShape) -> list[Update]:
        return delta_updates(self._options)

    def _trial_layer(self, shape: DeltaNetShape, **tensors: Any) -> tuple[DeltaNet, int]:
        return DeltaNet(shape=shape, **tensors), 2 * shape.heads

    def _update(
        self, update: Update, xbc: Tensor, dt: Tensor, y: Tensor, layer: DeltaNet, cache: Cache, batch: Batch
    ) -> None:
        *recurrence, b = _recurrence(xbc, dt, y, layer, cache)
        defers = update.algorithm == "deferred"
        pending = (cache[name] if defers or update.settle_first else None for name in PENDING)
        rows = self._rows(layer, batch)
        self._card.run("delta_update", *recurrence, *rows, b, update.block_rows, defers, *pending)

    def _scan(self, xbc: Tensor, dt: Tensor, y: Tensor, layer: DeltaNet, cache: Cache, batch: Batch) -> None:
        card, prefill = self._card, batch.prefill_rows
        *recurrence, b = _recurrence(xbc, dt, y, layer, cache)
        assert prefill is not None
        if self._options.may_defer:
            pending = (cache[name] for name in PENDING)
            card.run("delta_settle", *recurrence, *self._rows(layer, batch), b, prefill, *pending)
        size = card.run("delta_scan_bytes", len(xbc), len(prefill), layer.shape.heads)
        workspace = xbc.new_empty(size, dtype=torch.uint8)
        card.run("delta_scan", *recurrence, b, prefill, workspace, card.shared_bytes())


def _recurrence(vkq: Tensor, ab: Tensor, y: Tensor, layer: DeltaNet, cache: Cache) -> tuple[Any, ...]:
    a, b = ab.chunk(2, dim=1)
    return vkq, a, y, cache["state"], layer.decay_rate, None, layer.dt_bias, layer.shape.groups, b
