"""vLLM's Marlin: both products of a layer's experts, without routing or the activation between them."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.peers import vllm_files
from moray.bench.kernels.inputs import normal
from moray.bench.kernels.shapes import ExpertShape
from moray_kernels import WeightFormat


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Marlin:
    """Its weights are random bits, already in its packed layout, so its results are not checked."""

    def __init__(self, shape: ExpertShape, weight_format: WeightFormat, device: torch.device) -> None:
        torch.ops.load_library(vllm_files.folder() / "_moe_C_stable_libtorch.abi3.so")
        self._library = torch.ops._moe_C
        self._experts, self._format, self._device = shape.experts, weight_format, device
        self._hidden, self._width = shape.hidden, shape.width
        if weight_format is WeightFormat.MXFP4:  # padded as vLLM pads gpt-oss
            self._hidden, self._width = _round_up(shape.hidden, 256), _round_up(shape.width, 128)
        self._up_rows = self._width * (1 + shape.gated)
        self._up = self._weights(self._up_rows, self._hidden)
        self._down = self._weights(self._hidden, self._width)

    def _weights(self, rows: int, depth: int) -> tuple[Tensor | None, ...]:
        """Codes, bias, block scales, input scales and each matrix's own scale."""
        experts, device = self._experts, self._device
        codes = torch.randint(256, (experts, depth // 16, 8 * rows), dtype=torch.uint8, device=device)
        blocks = (experts, depth // self._format.block, rows)
        scales = torch.randint(116, 122, blocks, dtype=torch.uint8, device=device)
        if self._format is WeightFormat.MXFP4:
            bias = normal(experts, rows, device=device)
            return codes.view(torch.int32), bias, scales.view(torch.float8_e8m0fnu), None, None
        whole = torch.full((experts,), 2.0**100, device=device)
        return codes.view(torch.int32), None, scales.view(torch.float8_e4m3fn), None, whole

    def products(self, chosen: Tensor) -> Callable[[], object]:
        (tokens, top_k), assignments, device = chosen.shape, chosen.numel(), self._device
        block = next((size for size in (8, 16, 32, 48) if assignments / self._experts / size < 0.9), 64)
        order = chosen.new_empty(assignments + self._experts * (block - 1))
        owners, padded = chosen.new_empty(-(-len(order) // block)), chosen.new_empty(1)
        self._library.moe_align_block_size(chosen, self._experts, block, order, owners, padded, None)
        locks = chosen.new_zeros(4 * torch.cuda.get_device_properties(device).multi_processor_count)
        routes = (locks, order, owners, padded, torch.rand(tokens, top_k, device=device), block)
        fp4 = vllm_files.scalar_types().float4_e2m1f.id

        def product(x: Tensor, weights: tuple[Tensor | None, ...], rows: int, weighted: bool) -> None:
            self._library.moe_wna16_marlin_gemm(
                *(x, None, *weights),
                *(None, None, None),  # no zero points, groups or permutation
                *(*routes, assignments // len(x), weighted, fp4, len(x), rows, x.shape[1]),
                *(True, False, True, False),  # whole depth, no atomics, float32 sums, no float zero points
                *(-1, -1, -1),  # its own choice of tiles
            )

        x = normal(tokens, self._hidden, device=device)
        hidden = normal(assignments, self._width, device=device)

        def step() -> None:
            product(x, self._up, self._up_rows, weighted=False)
            product(hidden, self._down, self._hidden, weighted=True)

        return step
