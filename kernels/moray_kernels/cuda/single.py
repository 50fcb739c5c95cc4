"""Launches a single token's products on Hopper, with the norm before them: see sources/products/single/."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moray_kernels.cuda.card import Card
from moray_kernels.cuda.contest import CHAINED
from moray_kernels.cuda.norm import add_rms_norm
from moray_kernels.cuda.packing import CHUNK_DEPTH, PackedMatrix
from moray_kernels.cuda.products import Products, operands
from moray_kernels.cuda.single_plans import LEADING, Plan, Planner
from moray_kernels.cuda.tiles import fixed_parts
from moray_kernels.normed import Normed, rows_of
from moray_kernels.parameters import Activation

SHORT_BYTES = 16 << 20
"""A product that reads less ends before the next kernel could start, unless it admits that at once."""
_LONG_BYTES, _LAST_BYTES = 30_000_000, 20 << 20
_WIDEST_HELD_ROUTER = 8192  # as in single_router.cu


@dataclass(frozen=True)
class General:
    """The way of any number of tokens."""


Way = Plan | General


def trial_inputs(rows: Tensor, normed: bool) -> Callable[[], Tensor | Normed]:
    """Makes a token from two `rows`, anew for each launch, since a norm is computed only once."""
    weight = rows.new_ones(rows.shape[1], dtype=torch.float32)
    return lambda: Normed(rows[:1], rows[1:], weight, 1e-5) if normed else rows[:1]


def _last_chunks(matrix: PackedMatrix, plan: Plan) -> int:
    """A long product admits the next kernel near its end. That one's weights then use the memory's pause."""
    if matrix.nbytes < _LONG_BYTES:
        return 0
    run_chunks = matrix.depth / CHUNK_DEPTH / plan.splits / plan.blocks
    return max(4 * plan.groups, round(run_chunks * _LAST_BYTES / matrix.nbytes))  # At least a stage.


class SingleProducts:
    def __init__(self, card: Card, products: Products) -> None:
        self._card = card
        self._products = products

    def takes(self, x: Tensor | Normed) -> bool:
        return self._card.is_hopper and rows_of(x).shape[:-1] == (1,) and not self._products.forced

    def fits(self, x: Tensor | Normed, matrix: PackedMatrix) -> bool:
        return self.takes(x) and rows_of(x).shape[1] == matrix.depth and matrix.rows % 2 == 0

    def planner(self, matrix: PackedMatrix, *, routed: bool = False) -> Planner:
        """A routed product is never halved, even in a stack of one expert."""
        parts = 1 if routed else fixed_parts(self._card, matrix)
        return Planner(self._card, matrix, parts if self._products.invariant else None)

    def computed(self, x: Tensor | Normed) -> Tensor:
        return self.finished(x)[0] if isinstance(x, Normed) else x

    def finished(self, x: Normed) -> tuple[Tensor, Tensor]:
        """The norm and the sum: by a kernel of their own, if no product has computed them."""
        if x.result is None:
            x.result = add_rms_norm(self._card, x.x, x.residual, x.weight, x.epsilon)
        return x.result

    def linear(
        self,
        x: Tensor | Normed,
        matrices: Sequence[PackedMatrix],
        activation: Activation | None,
        outs: Sequence[Tensor],
    ) -> None:
        """By one matrix, and perhaps a companion."""
        self._run(self._choose(x, matrices, activation, outs), x, matrices, activation, outs)

    def multiply(
        self,
        plan: Plan,
        x: Tensor | Normed,
        matrices: Sequence[PackedMatrix],
        activation: Activation | None,
        outs: Sequence[Tensor],
    ) -> None:
        matrix, (row, norm) = matrices[0], self._row_and_norm(x)
        companion: tuple[object, ...] = None, None, 0, 0
        if len(matrices) > 1:
            companion = matrices[1].data, outs[1], *self.planner(matrix).companion(plan, matrices[1].rows)
        # What comes after a leading product would crowd onto the few multiprocessors that have room.
        is_short = matrix.nbytes < SHORT_BYTES and plan.role != LEADING
        own = operands(matrix, activation, row, outs[0])
        admission = is_short, _last_chunks(matrix, plan)
        self._card.run(
            f"single_{matrix.layout.name}",
            *own,
            *norm,
            *companion,
            *admission,
            *plan,
            self._products.invariant,
        )

    def router_logits(self, x: Tensor | Normed, router: PackedMatrix) -> Tensor:
        """Never timed, since every rank must get the same bits."""
        logits = rows_of(x).new_empty((1, router.rows), dtype=torch.float32)
        if self._products.invariant or router.depth > _WIDEST_HELD_ROUTER:
            self.multiply(self.planner(router).router(), x, [router], None, [logits])
        else:
            row, norm = self._row_and_norm(x)
            self._card.run("single_router", *operands(router, None, row, logits), *norm)
        return logits

    def _row_and_norm(self, x: Tensor | Normed) -> tuple[Tensor, tuple[object, ...]]:
        """MORAY_NORM_PARAMETERS of inputs.cuh. The launch that gets them computes a pending norm."""
        if not isinstance(x, Normed) or x.result is not None:
            return self.computed(x), (None, None, None, None, 0.0)
        # Other blocks are still reading the residual when the first has the sum.
        normed, total = x.x.new_empty(x.x.shape), None if x.residual is None else x.x.new_empty(x.x.shape)
        x.result = normed, x.x if total is None else total
        return x.x, (x.weight, x.residual, total, normed, float(x.epsilon))

    def _run(
        self,
        way: Way,
        x: Tensor | Normed,
        matrices: Sequence[PackedMatrix],
        activation: Activation | None,
        outs: Sequence[Tensor],
    ) -> None:
        if isinstance(way, Plan):
            self.multiply(way, x, matrices, activation, outs)
            return
        for matrix, out in zip(matrices, outs, strict=True):
            self._products.linear(self.computed(x), matrix, activation, out)

    def _choose(
        self,
        x: Tensor | Normed,
        matrices: Sequence[PackedMatrix],
        activation: Activation | None,
        outs: Sequence[Tensor],
    ) -> Way:
        (matrix, *companions), contest = matrices, self._products.contest
        normed, more_rows = isinstance(x, Normed) and x.result is None, sum(each.rows for each in companions)

        def list_ways() -> list[Way]:
            return [*self.planner(matrix).dense(normed, more_rows), General()]

        def prepare() -> list[Callable[[Way], object]]:
            made_up, spare = trial_inputs(contest.random(2, matrix.depth), normed), [o.clone() for o in outs]

            def launch(each: PackedMatrix, way: Way) -> None:
                self._run(way, made_up(), [each, *companions], activation, spare)

            launch(matrix, General())  # That way has a contest of its own.
            return [functools.partial(launch, each) for each in contest.layers_like(matrix, CHAINED)]

        key = ("single", *matrix.kind, more_rows, normed, self._products.invariant, outs[0].dtype)
        return contest.choose(key, 1, list_ways, prepare)
