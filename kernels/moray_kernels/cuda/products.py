"""Launches dense products and mixture-of-experts layers."""

import dataclasses
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moray_kernels.cuda.card import Card
from moray_kernels.cuda.packing import PANEL_ROWS, PackedMatrix, PackedRouter, pack, packed
from moray_kernels.cuda.tiles import Cublas, Dense, Method, Tiled, candidates
from moray_kernels.cuda.tuning import LONGEST_TIMED, Tuner, bucket
from moray_kernels.options import KernelError
from moray_kernels.parameters import Activation, Experts
from moray_kernels.weights import Weights

_ACTIVATIONS = {"relu_squared": 1, "silu_gated": 2, "clamped_swiglu": 3}
_MOST_EXPERTS = 320
_CHAINED = 8
# The routing kernel computes the logits of so many tokens, alone or in clusters; cuBLAS does those of more.
_LONGEST_SCORED, _LONGEST_CLUSTERED = 128, 768


@dataclass(frozen=True)
class Routes:
    counts: Tensor
    lists: Tensor
    places: Tensor
    weights: Tensor


def _encode(activation: Activation | None) -> tuple[int, float, float]:
    if activation is None:
        return 0, 0.0, 0.0
    return _ACTIVATIONS[activation.kind], float(activation.limit), float(activation.alpha)


def _width(matrix: PackedMatrix, activation: Activation | None) -> int:
    return matrix.rows // 2 if activation and activation.gated else matrix.rows


def _shape_of(matrix: PackedMatrix) -> tuple[object, ...]:
    return matrix.layout.name, matrix.plain is None, matrix.experts, matrix.rows, matrix.depth


class Products:
    def __init__(self, card: Card, tuner: Tuner) -> None:
        self._card = card
        self._tuner = tuner
        self._methods: dict[tuple[object, ...], Method] = {}
        self.forced: Method | None = None
        """For tests and benchmarks: used for every product but a router's."""
        self._alike: defaultdict[tuple[object, ...], list[weakref.ref[PackedMatrix]]] = defaultdict(list)
        # Zero between layers: routing fills it, and combining clears it.
        self._counts = torch.zeros(_MOST_EXPERTS, dtype=torch.int32, device=card.device)
        self._random_draw = self._counts.new_zeros(1)
        self._scoring_blocks = self._counts.new_zeros(_LONGEST_SCORED // 8)
        self._handover = self._counts.new_zeros(2)

    def prepare(self, weights: Weights) -> PackedMatrix:
        matrix = pack(self._card, weights)
        self._alike[_shape_of(matrix)].append(weakref.ref(matrix))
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

    def experts(self, x: Tensor, layer: Experts, forced: Tensor | None) -> Tensor:
        up, down = packed(layer.up), packed(layer.down)
        if x.dim() != 2 or x.shape[1] != up.depth or _width(up, layer.activation) != down.depth:
            raise KernelError("x, the up matrices and the down matrices do not fit together")
        if not up.experts == down.experts == layer.router.rows + layer.routing.shared:
            raise KernelError("the router and the stacks of experts differ in number")
        out = x.new_empty((len(x), down.rows))
        if not len(x):
            return out
        routes = self._route(x, layer, forced, self._counts, self._random_draw)
        try:
            results = self.run_experts(x, layer, routes)
            draw = self._random_draw if layer.routing.uniform else None
            self._card.run("combine", results, routes.weights, out, routes.counts, draw)
        except BaseException:
            self._counts.zero_()
            raise
        return out

    def run_experts(self, x: Tensor, layer: Experts, routes: Routes) -> Tensor:
        """Each assignment's result, not yet weighted."""
        up, down, assignments = packed(layer.up), packed(layer.down), len(routes.weights)
        first = self._choose(up, layer.activation, len(x), x.dtype, layer)
        second = self._choose(down, None, len(x), x.dtype, layer)
        hidden, results = x.new_empty((assignments, down.depth)), x.new_empty((assignments, down.rows))
        handover = self._handover if isinstance(first, Tiled) and self._card.is_hopper else None
        self._multiply(first, x, up, layer.activation, hidden, routes, handover)
        self._multiply(second, hidden, down, None, results, routes, handover, is_second=True)
        return results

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
            counts.new_empty((router.rows + routing.shared, tokens)),
            counts.new_empty((assignments, 2)),
            counts.new_empty(assignments, dtype=torch.float32),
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
            *(logits, router.rows, router.terms, router.bias, routing.selection_bias),
            *(
                routing.top_k,
                routing.shared,
                routing.scoring == "sigmoid",
                routing.normalize,
                float(routing.scale),
            ),
            *(forced, draw if routing.uniform else None),
            *(routes.counts, routes.lists, routes.places, routes.weights),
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
        self,
        matrix: PackedMatrix,
        activation: Activation | None,
        tokens: int,
        dtype: torch.dtype,
        layer: Experts | None = None,
    ) -> Method:
        if self.forced:
            return self.forced
        choices = layer.routing.top_k + layer.routing.shared if layer else 1
        size = bucket(tokens)
        routed = layer is not None
        key = (*_shape_of(matrix), routed, choices, size)
        if method := self._methods.get(key):
            return method
        methods = {repr(each): each for each in candidates(self._card, matrix, size * choices, routed=routed)}
        name = next(iter(methods))
        if len(methods) > 1 and size <= LONGEST_TIMED:
            if torch.cuda.is_current_stream_capturing() and not self._tuner.knows(f"product {key}"):
                return methods[name]
            trials = functools.partial(self._trials, methods, matrix, activation, size, dtype, layer)
            times = self._tuner.times(f"product {key}", list(methods), trials)
            name = min(times, key=times.__getitem__)
        self._methods[key] = methods[name]
        return methods[name]

    def _trials(
        self,
        methods: dict[str, Method],
        matrix: PackedMatrix,
        activation: Activation | None,
        tokens: int,
        dtype: torch.dtype,
        layer: Experts | None,
    ) -> dict[str, Callable[[], None]]:
        """Calls on made-up tokens: the real ones may be padding, which all goes to the same experts."""
        generator = torch.Generator(self._card.device)

        def random(rows: int, width: int) -> Tensor:
            return torch.randn(
                (rows, width), dtype=torch.bfloat16, device=self._card.device, generator=generator
            )

        routes, inputs, outputs = None, tokens, tokens
        if layer:
            uniform = dataclasses.replace(layer, routing=dataclasses.replace(layer.routing, uniform=True))
            routes = self.route_apart(random(tokens, layer.up.depth), uniform)
            outputs = len(routes.weights)
            inputs = tokens if matrix is layer.up else outputs
        x = random(inputs, matrix.depth)
        out = x.new_empty((outputs, _width(matrix, activation)), dtype=dtype)
        # A short product's speed depends on how it overlaps its neighbours, so it is timed as in a model:
        # one layer's matrix after another, with a norm between.
        layers = [other for ref in self._alike[_shape_of(matrix)] if (other := ref())]
        layers = (layers[:_CHAINED] if outputs <= (64 if layer else 256) else layers[:1]) or [matrix]
        token, norm_weight = random(1, 2048), torch.ones(2048, device=self._card.device)

        def chain(method: Method) -> None:
            for layer_matrix in layers:
                self._card.run("add_rms_norm", token, None, norm_weight, 1e-5, token)
                self._multiply(method, x, layer_matrix, activation, out, routes)

        return {name: functools.partial(chain, method) for name, method in methods.items()}
