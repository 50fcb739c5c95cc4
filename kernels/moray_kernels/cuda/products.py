"""Launches dense products and mixture-of-experts layers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moray_kernels.cuda.card import Card
from moray_kernels.cuda.contest import Contest
from moray_kernels.cuda.packing import PANEL_ROWS, PackedMatrix, PackedRouter, pack, packed
from moray_kernels.cuda.tiles import Cublas, Dense, Method, Tiled, candidates
from moray_kernels.cuda.tuning import Tuner, bucket, coarse_bucket
from moray_kernels.options import KernelError
from moray_kernels.parameters import Activation, Experts
from moray_kernels.weights import Weights

_ACTIVATIONS = {"relu_squared": 1, "silu_gated": 2, "clamped_swiglu": 3}
_MOST_EXPERTS = 544  # as in schedule.cuh
_CHAINED = 8  # layers in a trial of short products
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


def _encode(activation: Activation | None) -> tuple[int, float, float]:
    if activation is None:
        return 0, 0.0, 0.0
    return _ACTIVATIONS[activation.kind], float(activation.limit), float(activation.alpha)


def _width(matrix: PackedMatrix, activation: Activation | None) -> int:
    return matrix.rows // 2 if activation and activation.gated else matrix.rows


def _expert_outputs(x: Tensor, layer: Experts, routes: Routes) -> tuple[Tensor, Tensor]:
    assignments = len(routes.weights)
    return x.new_empty((assignments, layer.down.depth)), x.new_empty((assignments, layer.down.rows))


class Products:
    def __init__(self, card: Card, tuner: Tuner) -> None:
        self._card = card
        self._contest = Contest(card, tuner)
        self._methods: dict[tuple[object, ...], Method] = {}
        self._pairs: dict[tuple[object, ...], _Pair] = {}
        self.forced: Method | None = None
        """For tests and benchmarks: used for every product but a router's."""
        # Zero between layers: routing fills it, and combining clears it.
        self._counts = torch.zeros(_MOST_EXPERTS, dtype=torch.int32, device=card.device)
        self._random_draw = self._counts.new_zeros(1)
        self._scoring_blocks = self._counts.new_zeros(_LONGEST_SCORED // 8)
        self._handover = self._counts.new_zeros(2)

    def prepare(self, weights: Weights) -> PackedMatrix:
        matrix = pack(self._card, weights)
        self._contest.register(matrix)
        return matrix

    def linear(
        self, x: Tensor, matrix: PackedMatrix, activation: Activation | None, out: Tensor | None
    ) -> Tensor:
        if x.dim() != 2 or x.shape[1] != matrix.depth:
            raise KernelError(f"x must have shape [tokens, {matrix.depth}], not {tuple(x.shape)}")
        if out is None:
            out = x.new_empty((len(x), _width(matrix, activation)))
        if len(x):
            self._multiply(self._choose(matrix, activation, len(x), out.dtype), x, matrix, activation, out)
        return out

    def experts(
        self, x: Tensor, layer: Experts, forced: Tensor | None, inputs: Tensor, shared: Tensor | None
    ) -> Tensor:
        up, down = packed(layer.up), packed(layer.down)
        fits = x.shape[1:] == (layer.router.depth,) and inputs.shape == (len(x), up.depth)
        if not fits or _width(up, layer.activation) != down.depth:
            raise KernelError("x, the up matrices and the down matrices do not fit together")
        if not up.experts == down.experts == layer.routed + layer.routing.shared:
            raise KernelError("the router and the stacks of experts differ in number")
        out = x.new_empty((len(x), down.rows))
        if not len(x):
            return out
        routes = self._route(x, layer, forced, self._counts, self._random_draw)
        try:
            results = self.run_experts(inputs, layer, routes)
            draw = self._random_draw if layer.routing.uniform else None
            self._card.run("combine", results, routes.weights, shared, routes.gates, out, routes.counts, draw)
        except BaseException:
            self._counts.zero_()
            raise
        return out

    def run_experts(self, x: Tensor, layer: Experts, routes: Routes) -> Tensor:
        """Each assignment's result, not yet weighted."""
        methods = self._choose_pair(layer, len(x))
        hidden, results = _expert_outputs(x, layer, routes)
        self._multiply_pair(x, layer, routes, hidden, results, methods)
        return results

    def _multiply_pair(
        self, x: Tensor, layer: Experts, routes: Routes, hidden: Tensor, results: Tensor, methods: _Pair
    ) -> None:
        first, second = methods
        handover = self._handover if isinstance(first, Tiled) and self._card.is_hopper else None
        self._multiply(first, x, packed(layer.up), layer.activation, hidden, routes, handover)
        self._multiply(second, hidden, packed(layer.down), None, results, routes, handover, is_second=True)

    def route_apart(self, x: Tensor, layer: Experts, forced: Tensor | None = None) -> Routes:
        """Routes for timing, which leave the counts of real layers alone."""
        return self._route(
            x, layer, forced, torch.zeros_like(self._counts), torch.zeros_like(self._random_draw)
        )

    def _route(
        self, x: Tensor, layer: Experts, forced: Tensor | None, counts: Tensor, draw: Tensor
    ) -> Routes:
        router, routing, tokens = layer.router, layer.routing, len(x)
        if not isinstance(router, PackedRouter):
            raise KernelError("the router must come from prepare_router")
        assignments = tokens * (routing.top_k + routing.shared)
        routes = Routes(
            counts,
            counts.new_empty((layer.routed + routing.shared, tokens)),
            counts.new_empty((assignments, 2)),
            counts.new_empty(assignments, dtype=torch.float32),
            counts.new_empty(tokens, dtype=torch.float32) if routing.gated_shared else None,
        )
        logits = x.new_empty((tokens, router.matrix.rows), dtype=torch.float32)
        # Never timed: every rank must get the same bits, or a near-tie would send them to different experts.
        fits_cluster = self._card.is_hopper and router.matrix.rows <= 4 * PANEL_ROWS and router.depth >= 512
        clustered = fits_cluster and _LONGEST_SCORED < tokens <= _LONGEST_CLUSTERED
        scored = clustered or tokens <= _LONGEST_SCORED
        if not scored:
            self._multiply_with_cublas(x, router.matrix, None, logits)
        self._card.run(
            "route",
            *(x if scored else None, router.matrix.data, self._scoring_blocks),
            self._card.shared_bytes() if clustered else 0,
            *(logits, layer.routed, router.terms, router.bias, routing.selection_bias),
            *(
                routing.top_k,
                routing.shared,
                routing.scoring == "sigmoid",
                routing.normalize,
                float(routing.scale),
            ),
            *(forced, draw if routing.uniform else None),
            *(routes.counts, routes.lists, routes.places, routes.weights, routes.gates),
        )
        return routes

    def _multiply(
        self,
        method: Method,
        x: Tensor,
        matrix: PackedMatrix,
        activation: Activation | None,
        out: Tensor,
        routes: Routes | None = None,
        handover: Tensor | None = None,
        is_second: bool = False,
    ) -> None:
        if isinstance(method, Cublas):
            self._multiply_with_cublas(x, matrix, activation, out)
            return
        arguments = (
            *(matrix.data, matrix.rows, matrix.row_scales, matrix.bias),
            *(*_encode(activation), x, out),
            *((routes.counts, routes.lists, routes.places) if routes else (None, None, None)),
        )
        card, layout = self._card, matrix.layout.name
        if isinstance(method, Tiled):
            blocks = card.multiprocessors * method.resident, card.shared_bytes(method.resident)
            card.run(
                f"tiled_{layout}", *arguments, method.tokens, method.panels, *blocks, handover, is_second
            )
        elif isinstance(method, Dense):
            tile = method.tokens, method.panels, method.splits
            card.run(f"dense_{layout}", *arguments, *tile, card.shared_bytes(method.resident))
        else:
            shape = method.tokens, method.strips, method.splits
            spreading = method.spreading_bytes(card, matrix, len(out))
            card.run(f"direct_{layout}", *arguments, *shape, is_second, spreading)

    def _multiply_with_cublas(
        self, x: Tensor, matrix: PackedMatrix, activation: Activation | None, out: Tensor
    ) -> None:
        assert matrix.plain is not None
        if x.dtype != matrix.plain.dtype or out.shape != (len(x), _width(matrix, activation)):
            raise KernelError(f"x must be bfloat16, and out [{len(x)}, {_width(matrix, activation)}]")
        product = x.new_empty((len(x), matrix.rows)) if activation else out
        if product.dtype == torch.float32:
            torch.mm(x, matrix.plain.T, out_dtype=torch.float32, out=product)
            if matrix.bias is not None:
                product += matrix.bias
        elif matrix.plain_bias is None:
            torch.mm(x, matrix.plain.T, out=product)
        else:
            torch.addmm(matrix.plain_bias, x, matrix.plain.T, out=product)
        if activation:
            self._card.run("activate", *_encode(activation), product, out)

    def _choose(
        self, matrix: PackedMatrix, activation: Activation | None, tokens: int, dtype: torch.dtype
    ) -> Method:
        size, contest = bucket(tokens), self._contest
        key = (*matrix.kind, size)
        if known := self.forced or self._methods.get(key):
            return known

        def prepare() -> list[Callable[[Method], object]]:
            x = contest.random(size, matrix.depth)
            out = x.new_empty((size, _width(matrix, activation)), dtype=dtype)
            return [
                functools.partial(self._multiply, x=x, matrix=each, activation=activation, out=out)
                for each in contest.layers_like(matrix, _CHAINED if size <= 256 else 2)
            ]

        methods = candidates(self._card, matrix, size, routed=False)
        if winner := contest.winner(f"product {key}", size, methods, prepare):
            self._methods[key] = winner
        return winner or methods[0]

    def _choose_pair(self, layer: Experts, tokens: int) -> _Pair:
        """The two products overlap, so each is timed beside the other: first up, then down."""
        if self.forced:
            return self.forced, self.forced
        up, down, size, contest = packed(layer.up), packed(layer.down), coarse_bucket(tokens), self._contest
        assignments = size * (layer.routing.top_k + layer.routing.shared)
        key = (*up.kind, *down.kind, size, assignments)
        if known := self._pairs.get(key):
            return known

        def prepare() -> list[Callable[[_Pair], object]]:
            x, uniform = contest.random(size, up.depth), replace(layer.routing, uniform=True)
            routes = self.route_apart(
                contest.random(size, layer.router.depth), replace(layer, routing=uniform)
            )
            outputs, most = _expert_outputs(x, layer, routes), _CHAINED if assignments <= 64 else 1
            return [
                functools.partial(self._multiply_pair, x, replace(layer, up=u, down=d), routes, *outputs)
                for u, d in zip(contest.layers_like(up, most), contest.layers_like(down, most), strict=False)
            ]

        ups, downs = (candidates(self._card, each, assignments, routed=True) for each in (up, down))
        winner = contest.winner(f"up {key}", size, [(each, downs[0]) for each in ups], prepare)
        if winner:
            winner = contest.winner(f"down {key}", size, [(winner[0], each) for each in downs], prepare)
        if winner:
            self._pairs[key] = winner
        return winner or (ups[0], downs[0])
