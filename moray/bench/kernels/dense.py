"""Dense NVFP4 products, beside cuBLAS on the same weights in bfloat16.

Each time is one matrix's share of a graph of many, so that launches overlap as they do in a model.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moray.bench.kernels import floors
from moray.bench.kernels.cell import Cell
from moray.bench.kernels.checks import check, spread
from moray.bench.kernels.inputs import normal, random_fp4
from moray.bench.kernels.rig import Rig
from moray_kernels import WeightFormat

SHAPES = {"nemotron": ((10304, 2688), (2688, 4096))}
"""Rows and depth: of a Mamba layer's two projections."""
TOKENS = (1, 16, 32, 128, 200, 256, 512, 650, 1024, 2048, 3000, 8192)
"""Some are awkward, since a prefill has any size."""
_MATRICES = 20
_CHECKED_TOKENS = 256


def _time_each(
    rig: Rig, multiply: Callable[..., Tensor], x: Tensor, matrices: Sequence[Any], out: Tensor
) -> float:
    total = rig.time(lambda: [multiply(x, matrix, out=out) for matrix in matrices], repeats=5)
    return round(total / len(matrices), 2)


def cells(rig: Rig, model: str) -> Iterator[Cell]:
    operations, reference = rig.operations(), rig.reference
    for rows, depth in SHAPES[model]:
        weights = [random_fp4(WeightFormat.NVFP4, rows, depth, device=rig.device) for _ in range(_MATRICES)]
        packed, plain = [operations.prepare(each) for each in weights], reference.prepare(weights[0])
        dequantized = [each.dequantize().bfloat16().T for each in weights]
        for tokens in TOKENS:
            x, checked = normal(tokens, depth, device=rig.device), spread(tokens, _CHECKED_TOKENS, rig.device)
            out, expected = operations.linear(x, packed[0]), reference.linear(x[checked].float(), plain)
            error = check(f"the {rows}x{depth} product at {tokens} tokens", out[checked], expected)
            yield Cell(
                op="dense",
                model=model,
                sizes={"matrix": f"{rows}x{depth}", "tokens": tokens},
                moray_us=_time_each(rig, operations.linear, x, packed, out),
                floor_us=rig.floor_us(floors.products(WeightFormat.NVFP4, rows * depth, 1, tokens)),
                error=error,
                peers={"cublas": _time_each(rig, torch.mm, x, dequantized, out)},
            )
