"""The time of what `auto` chooses, beside the best of everything that can be forced.

    python -m benchmarks.choices

It needs a GPU, and prints one JSON line for each case. Times are for one of several layers in a graph, as
in a model. The field's fastest few are timed again, in turn with `auto`, so that luck does not pick the best.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from benchmarks.report import report
from moray.bench.kernels import dense, moe, ssu
from moray.bench.kernels.inputs import GPU, normal, random_experts, random_fp4
from moray.bench.kernels.recurrent_case import no_pages, random_case
from moray.bench.kernels.shapes import EXPERT_SHAPES, MAMBA_SHAPES
from moray.bench.kernels.timing import microseconds
from moray_kernels import Batch, KernelOptions, MambaShape, WeightFormat, create_operations
from moray_kernels.caches import DEFERRED_STEPS
from moray_kernels.cuda.operations import CudaOperations
from moray_kernels.cuda.packing import PackedMatrix
from moray_kernels.cuda.tiles import Dense, Direct, Tiled

Tile = Direct | Tiled | Dense

TOKENS = (1, 16, 32, 128, 512, 2048)
LAYERS = 8
DIRECT = [Direct(*each) for each in itertools.product((8, 16), (1, 2, 4, 5), (1, 2, 3, 4, 8, 16))]
TILED = [Tiled(*each) for each in itertools.product((16, 32, 64, 96, 128), (1, 2, 3, 4))]
DENSE = [Dense(*each) for each in itertools.product(range(16, 161, 16), range(1, 7), (1, 2, 4, 8), (1, 2, 4))]
DENSE += [Dense(*each) for each in itertools.product(range(112, 161, 16), range(7, 25))]


def compare(
    layers: Callable[[Any], object], field: Sequence[object], layer_count: int, cycle: int = 1, **case: Any
) -> None:
    """`layers(choice)` launches every layer; the choice None is `auto`."""

    def time(choice: object, repeats: int) -> float:
        return microseconds(functools.partial(layers, choice), repeats, cycle) / layer_count

    finalists = [None, *sorted(field, key=lambda choice: time(choice, 3))[:3]]
    rounds = [[time(choice, 7) for choice in finalists] for _ in range(3)]
    auto, *forced = map(statistics.median, zip(*rounds, strict=True))
    best = min(forced)
    name = str(finalists[1 + forced.index(best)])
    report(**case, auto_us=round(auto, 2), best_us=round(best, 2), best=name, over=f"{auto / best - 1:+.1%}")


def updates(model: str, state: str, rows: int) -> None:
    case = random_case(MAMBA_SHAPES[model], rows, 1, ssu.STATES[state]["state_dtype"], GPU)
    batch = Batch(case.slots, torch.ones_like(case.slots), no_pages(GPU))
    caches = [case.cache_for(backend(ssu_algorithm="auto", **ssu.STATES[state])) for _ in range(LAYERS)]

    def layers(algorithm: str | None) -> object:
        operations = backend(ssu_algorithm=algorithm or "auto", **ssu.STATES[state])
        batch.positions.add_(1)
        return [case.run(operations, case.xbc, case.dt, cache, batch) for cache in caches]

    field = (*ssu.EVERY_STEP[MambaShape], "deferred")
    compare(layers, field, LAYERS, DEFERRED_STEPS, op="ssu", model=model, state=state, batch=rows)


def products(calls: Sequence[Callable[[], object]], field: Sequence[Tile], **case: Any) -> None:
    """Each of `calls` is one layer, and follows a norm."""
    operations, token, weight = backend(), normal(1, 2048), torch.ones(2048, device=GPU)

    def layers(method: Tile | None) -> None:
        operations.products.forced = method
        for call in calls:
            operations.add_rms_norm(token, None, weight, 1e-5)
            call()

    compare(layers, field, len(calls), **case)


def fitting(methods: Sequence[Tile], matrix: PackedMatrix, outputs: int) -> list[Tile]:
    """Without those that are far too large or small for the tokens."""
    direct = [m for m in methods if isinstance(m, Direct) and m.strips * m.splits <= 16 and outputs <= 128]
    tokens = outputs / matrix.experts
    most = 2 * tokens + 32 if matrix.experts == 1 else 128  # experts' tiles shrink to their tokens
    others = [m for m in methods if not isinstance(m, Direct) and min(tokens, 256) / 4 <= m.tokens <= most]
    return [method for method in direct + others if method.fits(backend().card, matrix)]


def dense_products(rows: int, depth: int) -> None:
    matrices = [backend().prepare(random_fp4(WeightFormat.NVFP4, rows, depth)) for _ in range(LAYERS)]
    for tokens in TOKENS:
        x = normal(tokens, depth)
        calls = [functools.partial(backend().linear, x, matrix) for matrix in matrices]
        field = fitting([*DIRECT, *DENSE], cast(PackedMatrix, matrices[0]), tokens)
        products(calls, field, op="dense", matrix=f"{rows}x{depth}", tokens=tokens)


def experts(model: str) -> None:
    layers = [random_experts([backend()], moe.FORMATS[model], *EXPERT_SHAPES[model])[0] for _ in range(4)]
    layers = [replace(layer, routing=replace(layer.routing, uniform=True)) for layer in layers]
    for tokens in TOKENS:
        x, launcher = normal(tokens, layers[0].up.depth), backend().expert_kernels
        routes = [launcher.route_apart(x, layer) for layer in layers]
        calls = [
            functools.partial(launcher.run_experts, x, *each) for each in zip(layers, routes, strict=True)
        ]
        field = fitting([*DIRECT, *TILED], cast(PackedMatrix, layers[0].up), len(routes[0].weights))
        products(calls, field, op="moe", model=model, tokens=tokens)


@functools.cache
def backend(**options: Any) -> CudaOperations:
    return cast(CudaOperations, create_operations(KernelOptions(**options), GPU))


if __name__ == "__main__":
    for each in itertools.product(MAMBA_SHAPES, ssu.STATES, (1, 8, *ssu.BATCHES[MambaShape][1:])):
        updates(*each)
    for shape in dense.SHAPES["nemotron"]:
        dense_products(*shape)
    for name in ("gpt-oss-20b", "nemotron"):
        experts(name)
