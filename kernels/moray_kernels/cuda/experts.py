"""Launches mixture-of-experts layers: routing, the chosen experts' two products, and their weighted sum."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.cuda.card import Card
from moray_kernels.cuda.contest import CHAINED
from moray_kernels.cuda.packing import PANEL_ROWS, PackedMatrix, packed, packed_router
from moray_kernels.cuda.products import Products, operands, output_width
from moray_kernels.cuda.tiles import Method, Tiled, candidates, fixed_order_candidates
from moray_kernels.cuda.tuning import coarse_bucket
from moray_kernels.options import KernelError
from moray_kernels.parameters import Experts

_MOST_EXPERTS = 544  # as in tiled/sizes.cuh
# The routing kernel computes the logits of so many tokens, alone or in clusters; cuBLAS does those of more.
_LONGEST_SCORED, _LONGEST_CLUSTERED = 128, 768

_Pair = tuple[Method, Method]


@dataclass(frozen=True)
class Routes:
    counts: Tensor
    lists: Tensor
    places: Tensor
    weights: Tensor
    gates: Tensor | None
    logits: Tensor
    """Held, so that products which overlap the router are given other memory."""


def _expert_outputs(x: Tensor, layer: Experts, routes: Routes) -> tuple[Tensor, Tensor]:
    assignments = len(routes.weights)
    return x.new_empty((assignments, layer.down.depth)), x.new_empty((assignments, layer.down.rows))


def check_layer(x: Tensor, layer: Experts, inputs: Tensor) -> None:
    up, down = packed(layer.up), packed(layer.down)
    fits = x.shape[1:] == (layer.router.depth,) and inputs.shape == (len(x), up.depth)
    if not fits or output_width(up, layer.activation) != down.depth:
        raise KernelError("x, the up matrices and the down matrices do not fit together")
    if not up.experts == down.experts == layer.routed + layer.routing.shared:
        raise KernelError("the router and the stacks of experts differ in number")


def scoring(logits: Tensor, layer: Experts, forced: Tensor | None, draw: Tensor) -> tuple[object, ...]:
    """MORAY_SCORING_PARAMETERS of scoring.cuh."""
    router, routing = packed_router(layer.router), layer.routing
    weighing = routing.scoring == "sigmoid", routing.normalize, float(routing.scale)
    return (
        *(logits, layer.routed, router.terms, router.bias, routing.selection_bias),
        *(routing.top_k, routing.shared, *weighing, forced, draw if routing.uniform else None),
        routing.gated_shared,
    )


class ExpertKernels:
    def __init__(self, card: Card, products: Products) -> None:
        self._card = card
        self._products = products
        # Zero between layers: routing fills it, and combining clears it.
        self._counts = torch.zeros(_MOST_EXPERTS, dtype=torch.int32, device=card.device)
        self.random_draw, self._trial_draw = self._counts.new_zeros(1), self._counts.new_zeros(1)
        self._scoring_blocks = self._counts.new_zeros(_LONGEST_SCORED // 8)
        self._progress = self._counts.new_zeros(1 + _MOST_EXPERTS)

    def run(
        self,
        x: Tensor,
        layer: Experts,
        forced: Tensor | None,
        inputs: Tensor,
        shared: Tensor | None,
        batch: Batch | None,
    ) -> Tensor:
        check_layer(x, layer, inputs)
        out = x.new_empty((len(x), layer.down.rows))
        if not len(x):
            return out
        routes = self._route(x, layer, forced, self._counts, self.random_draw, batch)
        try:
            early = layer.routing.shared if self._routes_in_clusters(layer, len(x)) else 0
            results = self.run_experts(inputs, layer, routes, early)
            draw = self.random_draw if layer.routing.uniform else None
            self._card.run("combine", results, routes.weights, shared, routes.gates, out, routes.counts, draw)
        except BaseException:
            self._counts.zero_()
            raise
        return out

    def run_experts(self, x: Tensor, layer: Experts, routes: Routes, early: int = 0) -> Tensor:
        """Each assignment's result, not yet weighted. `early` shared experts may start beside the router."""
        methods = self._choose_pair(layer, len(x))
        hidden, results = _expert_outputs(x, layer, routes)
        self._multiply_pair(x, layer, routes, hidden, results, methods, early)
        return results

    def _multiply_pair(
        self,
        x: Tensor,
        layer: Experts,
        routes: Routes,
        hidden: Tensor,
        results: Tensor,
        methods: _Pair,
        early: int = 0,
    ) -> None:
        first, second = methods
        up, down, lists = packed(layer.up), packed(layer.down), (routes.counts, routes.lists, routes.places)
        if isinstance(first, Tiled) and up.layout == down.layout:
            self._card.run(
                f"tiled_pair_{up.layout.name}",
                *(*operands(up, layer.activation, x, hidden), *lists),
                *(down.data, down.rows, down.row_scales, down.bias, results),
                *(self._progress, early, *first.arguments(self._card)),
            )
            return
        self._products.multiply(first, x, up, layer.activation, hidden, lists)
        self._products.multiply(second, hidden, down, None, results, lists, is_second=True)

    def route_apart(
        self, x: Tensor, layer: Experts, forced: Tensor | None = None, batch: Batch | None = None
    ) -> Routes:
        """Routes for timing, which leave the counts of real layers alone."""
        return self._route(
            x, layer, forced, torch.zeros_like(self._counts), torch.zeros_like(self.random_draw), batch
        )

    @contextmanager
    def drawing_apart(self) -> Iterator[None]:
        """For timing whole layers, which must leave the random choices of real ones alike on all ranks."""
        real, self.random_draw = self.random_draw, self._trial_draw
        try:
            yield
        finally:
            self.random_draw = real

    def _routes_in_clusters(self, layer: Experts, tokens: int) -> bool:
        router = packed_router(layer.router)
        fits = self._card.is_hopper and router.matrix.rows <= 4 * PANEL_ROWS and router.depth >= 512
        return fits and _LONGEST_SCORED < tokens <= _LONGEST_CLUSTERED and not self._products.invariant

    def _route(
        self,
        x: Tensor,
        layer: Experts,
        forced: Tensor | None,
        counts: Tensor,
        draw: Tensor,
        batch: Batch | None,
    ) -> Routes:
        router, routing, tokens = packed_router(layer.router), layer.routing, len(x)
        assignments = tokens * (routing.top_k + routing.shared)
        logits = x.new_empty((tokens, router.matrix.rows), dtype=torch.float32)
        routes = Routes(
            counts,
            counts.new_empty((layer.routed + routing.shared, tokens)),
            counts.new_empty((assignments, 2)),
            counts.new_empty(assignments, dtype=torch.float32),
            counts.new_empty(tokens, dtype=torch.float32) if routing.gated_shared else None,
            logits,
        )
        # Every rank must get the same bits, or a near-tie would send them to different experts. So the way is
        # timed only with batch invariance, where all ways agree.
        clustered = self._routes_in_clusters(layer, tokens)
        scored = (clustered or tokens <= _LONGEST_SCORED) and not self._products.invariant
        if self._products.invariant:
            self._products.linear(x, router.matrix, None, logits)
        elif not scored:
            self._products.multiply_with_cublas(x, router.matrix, None, logits)
        self._card.run(
            "route",
            *(x if scored else None, router.matrix.data, self._scoring_blocks),
            self._card.shared_bytes() if clustered else 0,
            *scoring(logits, layer, forced, draw),
            *(routes.counts, routes.lists, routes.places, routes.weights, routes.gates),
            *((batch.slots, batch.width, batch.prefill_rows) if batch else (None, 1, None)),
        )
        return routes

    def _choose_pair(self, layer: Experts, tokens: int) -> _Pair:
        """The two products overlap, so each is timed beside the other: first up, then down."""
        if forced := self._products.forced:
            return forced, forced
        up, down = packed(layer.up), packed(layer.down)
        size, contest = coarse_bucket(tokens), self._products.contest
        assignments = size * (layer.routing.top_k + layer.routing.shared)
        key = (*up.kind, *down.kind, size, assignments)

        def prepare() -> list[Callable[[_Pair], object]]:
            x, uniform = contest.random(size, up.depth), replace(layer.routing, uniform=True)
            routes = self.route_apart(
                contest.random(size, layer.router.depth), replace(layer, routing=uniform)
            )
            outputs, most = _expert_outputs(x, layer, routes), CHAINED if assignments <= 64 else 1
            return [
                functools.partial(self._multiply_pair, x, replace(layer, up=u, down=d), routes, *outputs)
                for u, d in zip(contest.layers_like(up, most), contest.layers_like(down, most), strict=False)
            ]

        def ways(matrix: PackedMatrix) -> list[Method]:
            lister = fixed_order_candidates if self._products.invariant else candidates
            return lister(self._card, matrix, assignments, routed=True)

        first, _ = contest.choose(("up", *key), size, lambda: [*product(ways(up), ways(down)[:1])], prepare)
        if isinstance(first, Tiled) and up.layout == down.layout:  # One launch runs both.
            return first, first
        _, second = contest.choose(("down", *key), size, lambda: [*product([first], ways(down))], prepare)
        return first, second
