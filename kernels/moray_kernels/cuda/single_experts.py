"""Launches a single token's expert layer on Hopper: the router with the norm, and then two products."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from moray_kernels.cuda.card import Card
from moray_kernels.cuda.contest import CHAINED
from moray_kernels.cuda.experts import ExpertKernels, check_layer, scoring
from moray_kernels.cuda.packing import packed, packed_router
from moray_kernels.cuda.products import Products, operands
from moray_kernels.cuda.single import SHORT_BYTES, General, SingleProducts, trial_inputs
from moray_kernels.cuda.single_plans import Plan
from moray_kernels.normed import Normed, rows_of
from moray_kernels.parameters import Experts

_CHOICES_WORDS = 65  # as in single_experts.cu
_MOST_UNTIMED_CHOICES = 16  # With more, the up product leaves the down product no room to start.

Way = tuple[Plan, Plan] | General


class SingleExperts:
    def __init__(
        self, card: Card, products: Products, single: SingleProducts, general: ExpertKernels
    ) -> None:
        self._card = card
        self._products = products
        self._single = single
        self._general = general
        self._plans: dict[tuple[object, ...], tuple[list[Plan], list[Plan]]] = {}
        self._choices = torch.zeros(_CHOICES_WORDS, dtype=torch.int32, device=card.device)

    def run(
        self,
        x: Tensor | Normed,
        layer: Experts,
        forced: Tensor | None,
        inputs: Tensor | None,
        shared: Tensor | None,
    ) -> Tensor:
        check_layer(rows_of(x), layer, rows_of(x) if inputs is None else inputs)
        return self.run_in(self._choose(x, layer), x, layer, forced, inputs, shared)

    def run_in(
        self,
        way: Way,
        x: Tensor | Normed,
        layer: Experts,
        forced: Tensor | None = None,
        inputs: Tensor | None = None,
        shared: Tensor | None = None,
    ) -> Tensor:
        if isinstance(way, General):
            x = self._single.computed(x)
            return self._general.run(x, layer, forced, x if inputs is None else inputs, shared, None)
        up, down, in_order = packed(layer.up), packed(layer.down), self._products.invariant
        logits = self._single.router_logits(x, packed_router(layer.router).matrix)
        inputs = self._single.computed(x) if inputs is None else inputs
        choices, draw = layer.routing.top_k + layer.routing.shared, self._general.random_draw
        hidden, out = inputs.new_empty((choices, down.depth)), inputs.new_empty((1, down.rows))
        self._card.run(
            f"single_up_{up.layout.name}",
            *operands(up, layer.activation, inputs, hidden),
            *(*scoring(logits, layer, forced, draw), self._choices, *way[0], in_order),
        )
        self._card.run(
            f"single_down_{down.layout.name}",
            *operands(down, None, hidden, out),
            *(self._choices, shared, draw if layer.routing.uniform else None),
            *(down.nbytes * choices < SHORT_BYTES * down.experts, *way[1], in_order),
        )
        return out

    def _choose(self, x: Tensor | Normed, layer: Experts) -> Way:
        up, down, contest = packed(layer.up), packed(layer.down), self._products.contest
        choices, invariant = layer.routing.top_k + layer.routing.shared, self._products.invariant
        # The general way has other logits, and ranks must agree on those. Only a lone rank leaves its norm.
        is_free, normed = isinstance(x, Normed) or invariant, isinstance(x, Normed) and x.result is None
        key = (*up.kind, *down.kind, layer.router.depth, choices, is_free, normed, invariant)
        if key not in self._plans:
            planners = [self._single.planner(each, routed=True) for each in (up, down)]
            self._plans[key] = planners[0].up(choices, layer.routed), planners[1].down(choices)
        ups, downs = self._plans[key]
        if not (ups and downs) or (choices > _MOST_UNTIMED_CHOICES and not is_free):
            return General()

        def prepare() -> list[Callable[[Way], object]]:
            made_up = trial_inputs(contest.random(2, layer.router.depth), normed)
            inputs = contest.random(1, up.depth)
            uniform = replace(layer, routing=replace(layer.routing, uniform=True))

            def launch(each: Experts, way: Way) -> None:
                with self._general.drawing_apart():
                    self.run_in(way, made_up(), each, None, inputs)

            if is_free:
                launch(uniform, General())  # That way has contests of its own.
            stacks = zip(contest.layers_like(up, CHAINED), contest.layers_like(down, CHAINED), strict=False)
            return [functools.partial(launch, replace(uniform, up=u, down=d)) for u, d in stacks]

        def with_each_up() -> list[tuple[Plan, Plan]]:
            return [(each, downs[0]) for each in ups]

        def with_each_down() -> list[Way]:
            return [*((first, each) for each in downs), *([General()] if is_free else [])]

        first, _ = contest.choose(("single up", *key), 1, with_each_up, prepare)
        way = contest.choose(("single down", *key), 1, with_each_down, prepare)
        return way if isinstance(way, General) else (first, way[1])
