"""What the recurrent layers' launches share: the convolution, and the choice of an update by timing."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import CONV_HISTORY, DEFERRED_STEPS, Cache, RecurrentShape
from moray_kernels.cuda.card import Card
from moray_kernels.cuda.tuning import Tuner
from moray_kernels.options import KernelOptions
from moray_kernels.parameters import Recurrence

Shape = TypeVar("Shape", bound=RecurrentShape)
Layer = TypeVar("Layer", bound=Recurrence)

PENDING = ("pending_x", "pending_b", "pending_steps", "pending_count")
_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128)  # by 128 rows the card is full, and more change nothing


@dataclass(frozen=True)
class Update:
    algorithm: str
    block_rows: int = 0
    settle_first: bool = False
    """Needed when another batch size uses `deferred`."""


def convolve(card: Card, xbc: Tensor, layer: Recurrence, cache: Cache, batch: Batch) -> Tensor:
    out = xbc.new_empty(xbc.shape)
    filters = layer.conv_weight, layer.conv_bias
    card.run("convolve", xbc, out, cache["conv"], *filters, batch.slots, batch.prefill_rows)
    return out


class RecurrentKernels(ABC, Generic[Shape, Layer]):
    """`dt` is each token's scalars: one or more for each head."""

    def __init__(self, card: Card, tuner: Tuner, options: KernelOptions) -> None:
        self._card = card
        self._tuner = tuner
        self._options = options
        self.updates: dict[Shape, dict[int, Update]] = {}
        """For each shape, the update for each batch bucket."""

    @abstractmethod
    def _ways(self, shape: Shape) -> list[Update]: ...

    @abstractmethod
    def _trial_layer(self, shape: Shape, **tensors: Any) -> tuple[Layer, int]:
        """A layer with these tensors, and the width of its `dt`."""

    @abstractmethod
    def _update(
        self, update: Update, xbc: Tensor, dt: Tensor, y: Tensor, layer: Layer, cache: Cache, batch: Batch
    ) -> None: ...

    @abstractmethod
    def _scan(self, xbc: Tensor, dt: Tensor, y: Tensor, layer: Layer, cache: Cache, batch: Batch) -> None: ...

    def advance(
        self, shape: Shape, xbc: Tensor, dt: Tensor, layer: Layer, cache: Cache, batch: Batch
    ) -> Tensor:
        y = xbc.new_empty((len(xbc), shape.width))
        updates = self.choose(shape)
        if batch.decode_rows:
            size = next((size for size in _BUCKETS if batch.decode_rows <= size), _BUCKETS[-1])
            self._update(updates[size], xbc, dt, y, layer, cache, batch)
        if batch.prefill_rows is not None:
            self._scan(xbc, dt, y, layer, cache, batch)
        return y

    def describe(self) -> str:
        """Such as `deferred`, or `simple up to batch 4, then deferred`."""
        updates = next(iter(self.updates.values()))
        runs = [
            (name, max(sizes)) for name, sizes in itertools.groupby(updates, lambda n: updates[n].algorithm)
        ]
        return "".join(f"{name} up to batch {size}, then " for name, size in runs[:-1]) + runs[-1][0]

    def choose(self, shape: Shape) -> dict[int, Update]:
        if shape in self.updates:
            return self.updates[shape]
        updates = self._ways(shape)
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

    def _times(self, shape: Shape, updates: list[Update], rows: int) -> dict[Update, float]:
        options = self._options
        state = f"{options.state_dtype} {options.rounding_rounds} {shape}"
        key = f"ssu {options.mamba_backend} {options.ssu_algorithm} {state} {rows}"
        times = self._tuner.times(key, [repr(u) for u in updates], lambda: self._trials(shape, updates, rows))
        return {update: times[repr(update)] for update in updates}

    def _trials(self, shape: Shape, updates: list[Update], rows: int) -> dict[str, Callable[[], None]]:
        device, generator = self._card.device, torch.Generator(self._card.device)

        def random(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.rand(size, dtype=dtype, device=device, generator=generator)

        layer, scalars = self._trial_layer(
            shape,
            conv_weight=random(shape.conv_channels, CONV_HISTORY + 1),
            conv_bias=random(shape.conv_channels),
            decay_rate=-random(shape.heads),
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
            random(rows, n, dtype=torch.bfloat16) for n in (shape.conv_channels, scalars, shape.width)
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

    def _rows(self, layer: Layer, batch: Batch) -> tuple[Any, ...]:
        rounding = self._options.rounding_rounds, layer.layer, layer.first_head
        return batch.slots, batch.positions, batch.decode_rows, *rounding
