"""Plain PyTorch versions of every operation: the CPU path, and what the kernels are tested against."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import AttentionShape, Cache, MambaShape
from moray_kernels.operations import Operations
from moray_kernels.parameters import Activation, Attention, Experts, Mamba, Sampling
from moray_kernels.reference import attention, cursors, mamba, norms, products
from moray_kernels.reference import sampling as draws
from moray_kernels.weights import Matrix, WeightFormat, Weights


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.copy_(result)


class ReferenceOperations(Operations):
    """Arithmetic is float32 inside an operation, and each result is rounded to `options.dtype`."""

    _has_mamba = False

    def start(
        self,
        shapes: Iterable[AttentionShape | MambaShape],
        *,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._has_mamba = any(isinstance(shape, MambaShape) for shape in shapes)

    def choices(self) -> dict[str, str]:
        kinds = ["products", "attention"] + (["ssu", "scan"] if self._has_mamba else [])
        return dict.fromkeys(kinds, "reference")

    def prepare(self, weights: Weights) -> Matrix:
        return products.prepare(weights.to(self.device), self.options.dtype)

    def prepare_router(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return products.prepare(Weights(WeightFormat.DENSE, weight, bias=bias).to(self.device), torch.float32)

    def begin_step(self, token_ids: Tensor, batch: Batch, last_tokens: Tensor, lengths: Tensor) -> None:
        cursors.begin_step(token_ids, batch, last_tokens, lengths)

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation | None = None, out: Tensor | None = None
    ) -> Tensor:
        return _into(out, products.linear(x, products.weights_of(matrix), activation))

    def logits(self, x: Tensor, matrix: Matrix, out: Tensor | None = None) -> Tensor:
        return _into(out, products.linear(x, products.weights_of(matrix)).float())

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return norms.rms_norm(total, weight, epsilon), total

    def choose_experts(self, x: Tensor, layer: Experts) -> Tensor:
        """The routed experts of each token, in the form that `experts` takes as `forced`."""
        return products.route(x, layer)[0].int()

    def experts(self, x: Tensor, layer: Experts, forced: Tensor | None = None) -> Tensor:
        return products.experts(x, layer, forced)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Attention,
        cache: Cache,
        batch: Batch,
        out: Tensor | None = None,
    ) -> Tensor:
        return _into(out, attention.attend(q, k, v, layer, cache, batch))

    def convolve(self, xbc: Tensor, layer: Mamba, cache: Cache, batch: Batch) -> Tensor:
        return mamba.convolve(xbc, layer, cache, batch)

    def ssm(self, xbc: Tensor, dt: Tensor, layer: Mamba, cache: Cache, batch: Batch) -> Tensor:
        return mamba.ssm(xbc, dt, layer, cache, batch, self.options.rounding_rounds)

    def gated_norm(
        self,
        y: Tensor,
        gate: Tensor,
        weight: Tensor | None,
        group_width: int,
        epsilon: float,
        out: Tensor | None = None,
        mean_square: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        return _into(out, norms.gated_norm(y, gate, weight, group_width, epsilon, mean_square))

    def sample(self, logits: Tensor, sampling: Sampling, slots: Tensor, positions: Tensor) -> Tensor:
        return draws.sample(logits, sampling, slots, positions)
