"""`Operations` on Moray's CUDA kernels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import Cache, DeltaNetShape, MambaShape
from moray_kernels.cuda import packing
from moray_kernels.cuda.attention import AttentionKernels
from moray_kernels.cuda.card import Card
from moray_kernels.cuda.companions import Companions, is_companion
from moray_kernels.cuda.delta_net import DeltaNetKernels, norm_then_gate
from moray_kernels.cuda.drafting import CudaDrafting
from moray_kernels.cuda.experts import ExpertKernels
from moray_kernels.cuda.limits import check_limits, check_options
from moray_kernels.cuda.mamba import MambaKernels, gated_norm
from moray_kernels.cuda.norm import add_rms_norm
from moray_kernels.cuda.products import FEWEST_FP8_TOKENS, Products, output_width
from moray_kernels.cuda.recurrence import CacheUses, convolve
from moray_kernels.cuda.sampling import draw
from moray_kernels.cuda.shortlist import Shortlist, can_shortlist
from moray_kernels.cuda.single import SingleProducts
from moray_kernels.cuda.single_experts import SingleExperts
from moray_kernels.cuda.tuning import Tuner, tuned_sizes
from moray_kernels.draws import Gather
from moray_kernels.normed import Normed, rows_of
from moray_kernels.operations import GreedyHead, Operations, side_by_side
from moray_kernels.options import KernelOptions
from moray_kernels.parameters import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    GatedNorm,
    Mamba,
    Recurrence,
    Sampling,
)
from moray_kernels.shapes import Shape
from moray_kernels.weights import Matrix, Weights

_MOST_TAKEN_ROWS = 64


class CudaOperations(Operations):
    """Launches on the current stream, which must be on `device`. Use one stream at a time."""

    def __init__(self, options: KernelOptions, device: torch.device) -> None:
        check_options(options)
        super().__init__(options, device)
        self.card = Card(device, options.portable)
        self.drafting = CudaDrafting(self.card)
        self._cache_uses = CacheUses()
        self._side_stream = torch.cuda.Stream(device)

    # Made on first use, since a tuner needs the compiled kernels, and start() reports on compiling them.
    @cached_property
    def _tuner(self) -> Tuner:
        return Tuner(self.card)

    @cached_property
    def products(self) -> Products:
        return Products(self.card, self._tuner, self.options.batch_invariant)

    @cached_property
    def attention_kernels(self) -> AttentionKernels:
        return AttentionKernels(self.card, self.options, self.products.contest)

    @cached_property
    def expert_kernels(self) -> ExpertKernels:
        return ExpertKernels(self.card, self.products)

    @cached_property
    def companions(self) -> Companions:
        return Companions(self.card, self.products)

    @cached_property
    def single(self) -> SingleProducts:
        return SingleProducts(self.card, self.products)

    @cached_property
    def single_experts(self) -> SingleExperts:
        return SingleExperts(self.card, self.products, self.single, self.expert_kernels)

    @cached_property
    def mamba_kernels(self) -> MambaKernels:
        return MambaKernels(self.card, self._tuner, self.options, self._cache_uses)

    @cached_property
    def delta_net_kernels(self) -> DeltaNetKernels:
        return DeltaNetKernels(self.card, self._tuner, self.options, self._cache_uses)

    def start(self, shapes: Iterable[Shape], *, progress: Callable[[str], None] = lambda _: None) -> None:
        distinct = list(dict.fromkeys(shapes))
        check_limits(distinct, self.options, self.card.has_copy_engine)
        self.card.build(progress)
        for shape in distinct:
            if isinstance(shape, MambaShape | DeltaNetShape):
                progress("timing the SSU algorithms")
            if isinstance(shape, MambaShape):
                self.mamba_kernels.choose(shape)
            elif isinstance(shape, DeltaNetShape):
                self.delta_net_kernels.choose(shape)

    def choices(self) -> dict[str, str]:
        choices = {
            "architecture": self.card.architecture,
            "products": "marlin on " + ("wgmma" if self.card.is_hopper else "mma.sync"),
            "attention": "moray",
        }
        if self.mamba_kernels.updates:
            choices |= {
                "ssu": self.mamba_kernels.describe(),
                "ssu_backend": self.options.mamba_backend,
                "scan": "moray",
            }
        if self.delta_net_kernels.updates:
            choices |= {"ssu": self.delta_net_kernels.describe(), "ssu_backend": "moray", "scan": "moray"}
        return choices

    def tuned_sizes(self, most: int) -> list[int]:
        # The bucket in which FP8 activations begin has a choice for each side of that edge.
        return sorted({*tuned_sizes(most), min(most, FEWEST_FP8_TOKENS - 1)})

    def tune_within(self, step: Callable[[], object]) -> None:
        def with_the_same_experts() -> None:
            with self.expert_kernels.drawing_apart():
                self.expert_kernels.random_draw.zero_()
                step()

        self.products.contest.tune_within(with_the_same_experts)

    def stop_tuning(self) -> None:
        self._tuner.stopped = True

    def concurrently(self, calls: Sequence[Callable[[], object]]) -> None:
        # Outside a graph, the host's work for a second stream would cost more than it saves.
        if len(calls) < 2 or not torch.cuda.is_current_stream_capturing():
            return super().concurrently(calls)
        main = torch.cuda.current_stream()
        self._side_stream.wait_stream(main)
        with torch.cuda.stream(self._side_stream):
            super().concurrently(calls[:-1])
        calls[-1]()
        main.wait_stream(self._side_stream)

    def prepare(self, weights: Weights) -> Matrix:
        rounds = self.rounds_activations(weights, FEWEST_FP8_TOKENS)
        return self.products.prepare(replace(weights, fp8_inputs=rounds))

    def rounds_activations(self, weights: Weights, tokens: int) -> bool:
        allowed = self.options.fp8_activations and not self.options.batch_invariant and self.card.is_hopper
        wanted = weights.fp8_inputs and tokens >= FEWEST_FP8_TOKENS
        return allowed and wanted and packing.suits_fp8_cores(weights)

    def prepare_router(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return packing.pack_router(self.card, weight, bias)

    def transfer(self, source: Tensor, target: Tensor) -> None:
        self.card.run("transfer", source, target)

    def take(self, table: Tensor, rows: Tensor) -> Tensor:
        # torch's kernel is faster on many rows, but overlaps neither of its neighbours.
        if len(rows) > _MOST_TAKEN_ROWS or not rows.is_contiguous() or table.stride(0) * table.itemsize % 4:
            return super().take(table, rows)
        out = table.new_empty((len(rows), *table.shape[1:]))
        self.card.run("take", table.view(torch.int32), rows, out.view(torch.int32))
        return out

    def put(self, table: Tensor, slots: Tensor, values: Tensor, columns: Tensor | None = None) -> None:
        # torch's indexing takes the host a fifth of a millisecond, which an idle GPU spends waiting.
        self.card.run("put", table, slots, values, columns)

    def begin_step(self, token_ids: Tensor, batch: Batch, last_tokens: Tensor, lengths: Tensor) -> None:
        rows = batch.slots, batch.positions, batch.prefill_rows, batch.width
        self.card.run("begin_step", token_ids, *rows, last_tokens, lengths)
        self._cache_uses.begin_step()

    def linear(
        self,
        x: Tensor | Normed,
        matrix: Matrix,
        activation: Activation | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        matrix = packing.packed(matrix)
        if not self.single.fits(x, matrix):
            return self.products.linear(self.single.computed(x), matrix, activation, out)
        if out is None:
            out = rows_of(x).new_empty((1, output_width(matrix, activation)))
        self.single.linear(x, [matrix], activation, [out])
        return out

    def linears(self, x: Tensor | Normed, matrices: Sequence[Matrix]) -> Tensor:
        pair = [packing.packed(matrix) for matrix in matrices]
        is_pair = len(pair) == 2 and is_companion(pair[1]) and pair[0].rows % 2 == 0
        if not (is_pair and rows_of(x).shape[1:] == (pair[0].depth,) and self.companions.takes(len(x))):
            return super().linears(x, matrices)
        whole, outs = side_by_side(rows_of(x), [matrix.rows for matrix in pair])
        if self.single.takes(x):
            self.single.linear(x, pair, None, outs)
        else:
            self.companions.linear(self.single.computed(x), pair, outs)
        return whole

    def logits(self, x: Tensor, matrix: Matrix, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty((len(x), matrix.rows), dtype=torch.float32)
        return self.linear(x, matrix, None, out)

    def greedy_head(self, head: Matrix, tokens: int) -> GreedyHead:
        head = packing.packed(head)
        return (
            Shortlist(self, self.card, head, tokens)
            if can_shortlist(head)
            else super().greedy_head(head, tokens)
        )

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        return add_rms_norm(self.card, x, residual, weight, epsilon)

    def after_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        epsilon: float,
        body: Callable[[Tensor | Normed], Tensor],
    ) -> tuple[Tensor, Tensor]:
        if not self.single.takes(x):
            return super().after_norm(x, residual, weight, epsilon, body)
        normed = Normed(x, residual, weight, epsilon)
        return body(normed), self.single.finished(normed)[1]

    def experts(
        self,
        x: Tensor | Normed,
        layer: Experts,
        forced: Tensor | None = None,
        *,
        inputs: Tensor | None = None,
        shared: Tensor | None = None,
        batch: Batch | None = None,
    ) -> Tensor:
        if self.single.takes(x):
            return self.single_experts.run(x, layer, forced, inputs, shared)
        x = self.single.computed(x)
        return self.expert_kernels.run(x, layer, forced, x if inputs is None else inputs, shared, batch)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Attention,
        cache: Cache,
        batch: Batch,
        out: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        out = q.new_empty(q.shape) if out is None else out
        self.attention_kernels.attend(q, k, v, layer, cache, batch, out, gate)
        return out

    def convolve(self, xbc: Tensor, layer: Recurrence, cache: Cache, batch: Batch) -> Tensor:
        return convolve(self.card, xbc, layer, cache, batch)

    def ssm(self, xbc: Tensor, dt: Tensor, layer: Mamba, cache: Cache, batch: Batch) -> Tensor:
        return self.mamba_kernels.advance(layer.shape, xbc, dt, layer, cache, batch)

    def delta_rule(self, vkq: Tensor, ab: Tensor, layer: DeltaNet, cache: Cache, batch: Batch) -> Tensor:
        return self.delta_net_kernels.advance(layer.shape, vkq, ab, layer, cache, batch)

    def mamba(
        self, projected: Tensor, layer: Mamba, norm: GatedNorm, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        self.mamba_kernels.mix(layer.shape, projected, layer, norm, cache, batch, out)

    def delta_net(
        self, projected: Tensor, layer: DeltaNet, norm: GatedNorm, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        self.delta_net_kernels.mix(layer.shape, projected, layer, norm, cache, batch, out)

    def norm_then_gate(
        self, y: Tensor, gate: Tensor, weight: Tensor, epsilon: float, out: Tensor | None = None
    ) -> Tensor:
        out = y.new_empty(y.shape) if out is None else out
        norm_then_gate(self.card, y, gate, GatedNorm(weight, epsilon), out)
        return out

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
        out = y.new_empty(y.shape) if out is None else out
        gated_norm(self.card, y, gate, GatedNorm(weight, epsilon, mean_square), group_width, out)
        return out

    def sample(self, logits: Tensor, sampling: Sampling, slots: Tensor, positions: Tensor) -> Tensor:
        return draw(self.card, logits, 0, sampling, slots, positions)

    def draw_shard(
        self,
        logits: Tensor,
        first_token: int,
        sampling: Sampling,
        slots: Tensor,
        positions: Tensor,
        gather: Gather,
        top_p: bool = True,
    ) -> Tensor:
        return draw(self.card, logits, first_token, sampling, slots, positions, gather, top_p)
