"""Launches products with packed matrices, each in the way that is fastest for its shape."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from moray_kernels.cuda.card import Card
from moray_kernels.cuda.contest import CHAINED, Contest
from moray_kernels.cuda.packing import PANEL_ROWS, PackedMatrix, pack
from moray_kernels.cuda.tiles import (
    SPREAD_TOKENS,
    Cublas,
    Dense,
    Large,
    Method,
    Rounded,
    Spread,
    Tiled,
    candidates,
    fixed_order_candidates,
    rounded_candidates,
)
from moray_kernels.cuda.tuning import Tuner, bucket
from moray_kernels.options import KernelError
from moray_kernels.parameters import Activation
from moray_kernels.weights import Weights

FEWEST_FP8_TOKENS = 128
_SPREAD_SPARE_BYTES = 48 * 1024  # of shared memory, in which the next kernel can start
_ACTIVATIONS = {"relu_squared": 1, "silu_gated": 2, "clamped_swiglu": 3}


def _encode(activation: Activation | None) -> tuple[int, float, float]:
    if activation is None:
        return 0, 0.0, 0.0
    return _ACTIVATIONS[activation.kind], float(activation.limit), float(activation.alpha)


def output_width(matrix: PackedMatrix, activation: Activation | None) -> int:
    return matrix.rows // 2 if activation and activation.gated else matrix.rows


def operands(
    matrix: PackedMatrix, activation: Activation | None, x: Tensor, out: Tensor
) -> tuple[object, ...]:
    """MORAY_OPERAND_PARAMETERS of product.cuh."""
    return matrix.data, matrix.rows, matrix.row_scales, matrix.bias, *_encode(activation), x, out


class Products:
    def __init__(self, card: Card, tuner: Tuner, invariant: bool) -> None:
        self._card = card
        self.invariant = invariant
        self.contest = Contest(card, tuner)
        self.forced: Method | None = None
        """For tests and benchmarks: used for every product but a router's."""
        # Two of the largest tiles for each block, as dense/mailbox.cuh leaves them.
        sums = 2 * 4 * PANEL_ROWS * max(SPREAD_TOKENS) * card.multiprocessors if card.is_hopper else 0
        self._mailbox = torch.full((sums,), -1, dtype=torch.int32, device=card.device)

    def prepare(self, weights: Weights) -> PackedMatrix:
        matrix = pack(self._card, weights)
        self.contest.register(matrix)
        return matrix

    def linear(
        self, x: Tensor, matrix: PackedMatrix, activation: Activation | None, out: Tensor | None
    ) -> Tensor:
        if x.dim() != 2 or x.shape[1] != matrix.depth:
            raise KernelError(f"x must have shape [tokens, {matrix.depth}], not {tuple(x.shape)}")
        if out is None:
            out = x.new_empty((len(x), output_width(matrix, activation)))
        if len(x):
            self.multiply(self.choose(matrix, activation, len(x), out.dtype), x, matrix, activation, out)
        return out

    def multiply(
        self,
        method: Method,
        x: Tensor,
        matrix: PackedMatrix,
        activation: Activation | None,
        out: Tensor,
        routes: tuple[Tensor, Tensor, Tensor] | None = None,
        is_second: bool = False,
    ) -> None:
        """`is_second`: the launch before is a product with the same routes, or else the same `x`."""
        if isinstance(method, Cublas):
            self.multiply_with_cublas(x, matrix, activation, out)
            return
        if isinstance(method, Large | Rounded):
            self._multiply_large(method, x, matrix, activation, out)
            return
        card, layout, own = self._card, matrix.layout.name, operands(matrix, activation, x, out)
        arguments = (*own, *(routes or (None, None, None)))
        if isinstance(method, Spread):
            room = card.multiprocessors, card.shared_bytes() - _SPREAD_SPARE_BYTES
            card.run(f"spread_{layout}", *own, self._mailbox, method.tokens, method.early_stages, *room)
        elif isinstance(method, Tiled):
            card.run(f"tiled_{layout}", *arguments, *method.arguments(card))
        elif isinstance(method, Dense):
            tile = method.tokens, method.panels, method.splits
            card.run(f"dense_{layout}", *arguments, *tile, card.shared_bytes(method.resident), is_second)
        else:
            shape = method.tokens, method.strips, method.splits
            spreading = method.spreading_bytes(card, matrix, len(out))
            card.run(f"direct_{layout}", *arguments, *shape, is_second, spreading)

    def _multiply_large(
        self,
        method: Large | Rounded,
        x: Tensor,
        matrix: PackedMatrix,
        activation: Activation | None,
        out: Tensor,
    ) -> None:
        card, target = self._card, out
        if out.data_ptr() % 16 or out.stride(0) % 8 or out.shape[-1] % 8:
            # The copy engine writes whole runs of 16 bytes.
            target = out.new_empty((len(out), out.shape[-1] + -out.shape[-1] % 8))[:, : out.shape[-1]]
        arguments, room = operands(matrix, activation, x, target), (card.multiprocessors, card.shared_bytes())
        if isinstance(method, Rounded):
            scratch = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(len(x), dtype=torch.float32)
            card.run(
                f"rounded_{matrix.layout.name}", *arguments, *scratch, method.tokens, method.panels, *room
            )
        else:
            card.run(f"large_{matrix.layout.name}", *arguments, *room)
        if target is not out:
            out.copy_(target)

    def multiply_with_cublas(
        self, x: Tensor, matrix: PackedMatrix, activation: Activation | None, out: Tensor
    ) -> None:
        assert matrix.plain is not None
        if x.dtype != matrix.plain.dtype or out.shape != (len(x), output_width(matrix, activation)):
            raise KernelError(f"x must be bfloat16, and out [{len(x)}, {output_width(matrix, activation)}]")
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

    def choose(
        self, matrix: PackedMatrix, activation: Activation | None, tokens: int, dtype: torch.dtype
    ) -> Method:
        size, contest = bucket(tokens), self.contest
        lister = self._lister_for(matrix, activation, tokens, dtype)

        def list_ways() -> list[Method]:
            return [
                way for way in lister(self._card, matrix, size) if way != Large() or dtype == torch.bfloat16
            ]

        def prepare() -> list[Callable[[Method], object]]:
            x = contest.random(size, matrix.depth)
            out = x.new_empty((size, output_width(matrix, activation)), dtype=dtype)
            return [
                functools.partial(self.multiply, x=x, matrix=each, activation=activation, out=out)
                for each in contest.layers_like(matrix, CHAINED if size <= 256 else 2)
            ]

        key = ("product", *matrix.kind, size, lister.__name__, dtype)
        return self.forced or contest.choose(key, size, list_ways, prepare)

    def _lister_for(
        self, matrix: PackedMatrix, activation: Activation | None, tokens: int, dtype: torch.dtype
    ) -> Callable[[Card, PackedMatrix, int], list[Method]]:
        """Rounding to FP8 changes the result, so a rule decides it, and never a timing."""
        if matrix.fp8_inputs and tokens >= FEWEST_FP8_TOKENS and dtype == torch.bfloat16:
            return rounded_candidates
        # After cuBLAS, an activation takes eight columns at a time.
        is_ragged = matrix.plain is not None and activation and output_width(matrix, activation) % 8
        return fixed_order_candidates if self.invariant or is_ragged else candidates
