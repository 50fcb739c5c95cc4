"""What the recurrent layers' launches share: the convolution, and the choice of an update by timing."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import CONV_HISTORY, DEFERRED_STEPS, Cache, RecurrentShape
from moray_kernels.cuda.card import Card
from moray_kernels.cuda.tuning import Tuner
from moray_kernels.cuda.updates import WIDTHS, Update, deferred_updates
from moray_kernels.options import KernelError, KernelOptions
from moray_kernels.parameters import GatedNorm, Recurrence

Shape = TypeVar("Shape", bound=RecurrentShape)
Layer = TypeVar("Layer", bound=Recurrence)

_LOG = ("pending_x", "pending_b", "pending_steps", "written_tokens")
_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_MOST_TRIAL_BYTES = 768 << 20  # of state: by then the card is full, and more rows change nothing
_NEAR_TIE = 1.03
_LARGEST_CLUSTER = 16  # as in cluster.cuh


def convolve(card: Card, xbc: Tensor, layer: Recurrence, cache: Cache, batch: Batch) -> Tensor:
    out = xbc.new_empty(xbc.shape)
    rows = batch.slots, batch.positions, batch.width, batch.prefill_rows
    card.run("convolve", xbc, out, cache["conv"], layer.conv_weight, layer.conv_bias, *rows)
    return out


class CacheUses:
    """`begin_step` admits no kernel early. So the first to use a cache after it may read that at once."""

    def __init__(self) -> None:
        self._used: set[int] | None = None

    def begin_step(self) -> None:
        self._used = set()

    def is_first(self, cache: Cache) -> bool:
        if self._used is None or cache["state"].data_ptr() in self._used:
            return False
        self._used.add(cache["state"].data_ptr())
        return True


class RecurrentKernels(ABC, Generic[Shape, Layer]):
    """`dt` is each token's scalars: one or more for each head."""

    prefix: ClassVar[str]
    """Of the names of this kind's kernels."""

    def __init__(self, card: Card, tuner: Tuner, options: KernelOptions, uses: CacheUses) -> None:
        self._card = card
        self._uses = uses
        self._tuner = tuner
        self._options = options
        self.updates: dict[Shape, dict[tuple[int, int], Update]] = {}
        """For each shape, the update for each bucket of width and rows."""
        self.forced: Update | None = None

    @abstractmethod
    def _every_step_ways(self, shape: Shape) -> list[Update]: ...

    @abstractmethod
    def _norm_rows(self, shape: Shape) -> int: ...

    @abstractmethod
    def _trial_layer(self, shape: Shape, **tensors: Any) -> tuple[Layer, GatedNorm]:
        """A layer with these tensors, and a norm for it."""

    @abstractmethod
    def _arguments(self, xbc: Tensor, dt: Tensor, y: Tensor, layer: Layer, cache: Cache) -> tuple[Any, ...]:
        """What every kernel of this kind begins with."""

    @abstractmethod
    def _scan(self, xbc: Tensor, dt: Tensor, y: Tensor, layer: Layer, cache: Cache, rows: Tensor) -> None: ...

    @abstractmethod
    def _norm(self, y: Tensor, gate: Tensor, norm: GatedNorm, shape: Shape, out: Tensor) -> None: ...

    def advance(
        self, shape: Shape, xbc: Tensor, dt: Tensor, layer: Layer, cache: Cache, batch: Batch
    ) -> Tensor:
        """The recurrence alone."""
        y = xbc.new_empty((len(xbc), shape.width))
        self._update(replace(self._way(shape, batch), convolves=False), xbc, dt, y, layer, cache, batch)
        self._prefill(xbc, dt, y, layer, cache, batch)
        return y

    def mix(
        self,
        shape: Shape,
        projected: Tensor,
        layer: Layer,
        norm: GatedNorm,
        cache: Cache,
        batch: Batch,
        out: Tensor,
        update: Update | None = None,
    ) -> None:
        """The convolution, recurrence and norm: one launch, where the step and the update allow it."""
        update, (gate, xbc, dt) = update or self._way(shape, batch), projected.split(shape.projection, dim=1)
        has_prefill = batch.prefill_rows is not None
        norms = update.norms and not has_prefill and norm.weight is not None and not norm.mean_square
        y = out if norms else xbc.new_empty(out.shape)
        if not update.convolves:
            xbc = convolve(self._card, xbc, layer, cache, batch)
        self._update(update, xbc, dt, y, layer, cache, batch, (gate, norm) if norms else None)
        if update.convolves and has_prefill:
            xbc = convolve(self._card, xbc, layer, cache, replace(batch, slots=batch.slots[:0]))
        self._prefill(xbc, dt, y, layer, cache, batch)
        if not norms:
            self._norm(y, gate, norm, shape, out)

    def _update(
        self,
        update: Update,
        xbc: Tensor,
        dt: Tensor,
        y: Tensor,
        layer: Layer,
        cache: Cache,
        batch: Batch,
        norm: tuple[Tensor, GatedNorm] | None = None,
    ) -> None:
        is_ready = self._uses.is_first(cache)
        if not batch.decode_rows:
            return
        if update.algorithm != "deferred":
            if batch.width > 1:
                raise KernelError(f"decode rows of {batch.width} tokens need KernelOptions(drafts=...)")
            return self._update_every_step(update, xbc, dt, y, layer, cache, batch)
        self._card.run(
            f"{self.prefix}_deferred",
            *self._arguments(xbc, dt, y, layer, cache),
            *self._rows(layer, batch),
            *(cache[name] for name in _LOG),
            *(batch.width, update.threads, update.block_rows, update.run_rows, is_ready),
            *(cache["conv"] if update.convolves else None, layer.conv_weight, layer.conv_bias),
            *((norm[0], norm[1].weight, float(norm[1].epsilon)) if norm else (None, None, 0.0)),
        )

    def _update_every_step(
        self, update: Update, xbc: Tensor, dt: Tensor, y: Tensor, layer: Layer, cache: Cache, batch: Batch
    ) -> None:
        arguments = *self._arguments(xbc, dt, y, layer, cache), *self._rows(layer, batch)
        self._card.run(f"{self.prefix}_{update.algorithm}", *arguments, update.block_rows)

    def _prefill(self, xbc: Tensor, dt: Tensor, y: Tensor, layer: Layer, cache: Cache, batch: Batch) -> None:
        if (rows := batch.prefill_rows) is None:
            return
        if self._options.defers:
            arguments = *self._arguments(xbc, dt, y, layer, cache), *self._rows(layer, batch)
            self._card.run(f"{self.prefix}_settle", *arguments, rows, *(cache[name] for name in _LOG))
        self._scan(xbc, dt, y, layer, cache, rows)

    def _rows(self, layer: Layer, batch: Batch) -> tuple[Any, ...]:
        rounding = self._options.rounding_rounds, layer.layer, layer.first_head
        return batch.slots, batch.positions, batch.decode_rows, *rounding

    def describe(self) -> str:
        """Such as `deferred`, or `simple up to batch 4, then vertical`."""
        updates = next(iter(self.updates.values()))
        runs = itertools.groupby(_BUCKETS, lambda rows: updates[1, rows].algorithm)
        *first, (last, _) = [(name, max(sizes)) for name, sizes in runs]
        return "".join(f"{name} up to batch {size}, then " for name, size in first) + last

    def ways(self, shape: Shape, width: int = 1) -> list[Update]:
        """Every update that the options allow, and that fits on the card."""
        if not self._options.defers:
            return self._every_step_ways(shape)
        norm_rows, empty = (
            self._norm_rows(shape),
            shape.cache_layout(self._options).allocate(0, self._card.device),
        )
        sizes = empty["state"], empty["pending_x"].shape[2], width

        def fits(way: Update) -> bool:
            block = way.block_rows, way.run_rows, norm_rows * way.norms
            taken: int = self._card.run(f"{self.prefix}_deferred_bytes", *sizes, *block)
            return taken <= self._card.shared_bytes()

        largest_cluster = _LARGEST_CLUSTER if self._card.is_hopper else 1
        return list(filter(fits, deferred_updates(shape, width, norm_rows, largest_cluster)))

    def choose(self, shape: Shape) -> dict[tuple[int, int], Update]:
        if shape not in self.updates:
            widths = {min(width, 1 + self._options.drafts) for width in WIDTHS}
            self.updates[shape] = {
                (width, rows): self._fastest(shape, width, rows)
                for width, rows in itertools.product(sorted(widths), _BUCKETS)
            }
        return self.updates[shape]

    def _way(self, shape: Shape, batch: Batch) -> Update:
        if self.forced:
            return self.forced
        updates, rows = self.choose(shape), min(batch.decode_rows, _BUCKETS[-1])
        for (most_tokens, most_rows), update in updates.items():
            if batch.width <= most_tokens and rows <= most_rows:
                return update
        raise KernelError(f"decode rows of {batch.width} tokens need KernelOptions(drafts={batch.width - 1})")

    def _fastest(self, shape: Shape, width: int, rows: int) -> Update:
        rows = min(rows, self._most_trial_rows(shape))
        options, ways = self._options, {repr(way): way for way in self.ways(shape, width)}
        state = f"{options.state_dtype} {options.rounding_rounds} {options.drafts} {shape}"
        key = f"ssu {options.mamba_backend} {options.ssu_algorithm} {state} {rows} by {width}"
        times = self._tuner.times(key, ways, lambda: self._trials(shape, ways, width, rows))
        # Longer runs take fewer blocks and instructions, which tells within a step and at the power limit.
        bound = min(times.values()) * (_NEAR_TIE if rows >= 32 else 1)
        tied = [name for name in ways if times[name] <= bound]
        return ways[min(tied, key=lambda name: (-ways[name].run_rows, times[name]))]

    def _most_trial_rows(self, shape: Shape) -> int:
        row_bytes = shape.width * shape.state_size * self._options.state_dtype.itemsize
        return max(rows for rows in _BUCKETS if rows == 1 or rows * row_bytes <= _MOST_TRIAL_BYTES)

    def _trials(
        self, shape: Shape, ways: dict[str, Update], width: int, rows: int
    ) -> dict[str, Callable[[], None]]:
        device, generator = self._card.device, torch.Generator(self._card.device)

        def random(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.rand(size, dtype=dtype, device=device, generator=generator)

        layer, norm = self._trial_layer(
            shape,
            conv_weight=random(shape.conv_channels, CONV_HISTORY + 1),
            conv_bias=random(shape.conv_channels),
            decay_rate=-random(shape.heads),
            dt_bias=random(shape.heads),
        )
        # A trial is a whole write cycle. Small batches take turns among slots, so that L2 holds no state.
        turns = max(1, min(DEFERRED_STEPS, 128 // rows))
        cache = shape.cache_layout(self._options).allocate(turns * rows + 1, device)
        cache["state"].normal_(generator=generator)
        slots = torch.arange(1, turns * rows + 1, dtype=torch.int32, device=device).view(turns, rows)
        steps, visits = slots.new_tensor(range(DEFERRED_STEPS))[:, None], DEFERRED_STEPS // turns
        positions = steps % turns * visits + steps // turns + slots[0]  # Rows write at different steps.
        columns = sum(shape.projection)
        projected = random(rows * width, columns + -columns % 8, dtype=torch.bfloat16)[:, :columns]
        out = projected.new_empty((rows * width, shape.width))

        def cycle(update: Update) -> None:
            positions.add_(visits)
            for step in range(DEFERRED_STEPS):
                self._uses.begin_step()  # As in a model. The results are not used.
                batch = Batch(slots[step % turns], positions[step], slots, width=width)
                self.mix(shape, projected, layer, norm, cache, batch, out, update)

        return {name: functools.partial(cycle, way) for name, way in ways.items()}
