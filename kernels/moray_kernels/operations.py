"""Every operation that a model needs. `ReferenceOperations` defines the results; `CudaOperations` is fast."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from moray_kernels.batch import Batch
from moray_kernels.caches import Cache
from moray_kernels.drafting import Drafting
from moray_kernels.draws import Gather
from moray_kernels.normed import Normed, rows_of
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

GreedyHead = Callable[[Tensor, Tensor], Tensor]
"""Takes `x` and `out`."""


def side_by_side(like: Tensor, widths: Sequence[int]) -> tuple[Tensor, Sequence[Tensor]]:
    """An empty tensor with a row for each of `like`'s, and its column slices of these widths."""
    whole = like.new_empty((len(like), sum(widths)))
    return whole, whole.split(widths, dim=1) if len(widths) > 1 else (whole,)


class Operations(ABC):
    """Activations are `[tokens, width]` in `options.dtype`.

    They, and every `out`, may be column slices of a wider tensor, starting on a multiple of 8 columns.

    With `options.drafts`, a decode row has up to `1 + drafts` tokens, and any of them but the first may be
    rejected. No operation is told so: the slot's next row, of either kind, starts at an earlier position,
    and must get what it would have got had the tokens from there on never run. So each cache is addressed
    by position, and a copy of a slot can go on from any token of its last decode row. Only a row's own
    tokens are new in a step, but a kernel that starts early must take all `width` of them to be missing.
    The layouts with drafts also hold for rows of one token.

    With `options.batch_invariant`, a token's bits depend on its sequence's inputs and on which of its tokens
    were in prefill rows. They do not depend on other rows, capacities, slots, pages, tuning, `drafts`, the
    width of a decode row or where a prompt is cut. The caller keeps to three terms:

    - A sequence's prefill rows all come before its decode rows.
    - Each prefill row starts at a multiple of 64.
    - A decode row keeps only tokens that share `position // 8` with its first. The others are rejected.
    """

    drafting: Drafting

    def __init__(self, options: KernelOptions, device: torch.device) -> None:
        self.options = options
        self.device = device

    @abstractmethod
    def start(self, shapes: Iterable[Shape], *, progress: Callable[[str], None] = lambda _: None) -> None:
        """Refuse, with a KernelError, layers that cannot run, and compile what the others need.

        Call it with a rank's layers before loading weights, so that a refusal comes early.
        """

    @abstractmethod
    def choices(self) -> dict[str, str]:
        """Which kernel serves each kind of work. The key `ssu` is there for a model with recurrent layers."""

    def tuned_sizes(self, most: int) -> list[int]:
        """Token counts, up to `most`, that between them meet every choice that is made by timing."""
        return []

    def tune_within(self, step: Callable[[], object]) -> None:  # noqa: B027
        """Times the choices that `step` meets again, among their real neighbours.

        It is called any number of times, in CUDA graphs too, and so must have no collective.
        """

    def stop_tuning(self) -> None:  # noqa: B027
        """From now on nothing is timed. A size that was never met gets the best guess."""

    def concurrently(self, calls: Sequence[Callable[[], object]]) -> None:
        """Make calls that write nothing that another reads or writes. A CUDA graph runs them side by side.

        Only the last may use `linear`, `linears`, `logits` or `experts`, or a collective.
        """
        for call in calls:
            call()

    @abstractmethod
    def prepare(self, weights: Weights) -> Matrix:
        """Move `weights`, from any device, to this one, and repack them."""

    def rounds_activations(self, weights: Weights, tokens: int) -> bool:
        """Whether `linear` first does `round_to_fp8` to so many tokens, for a matrix made of `weights`."""
        return False

    @abstractmethod
    def prepare_router(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """The same for a router's `[experts, width]` matrix, keeping a float32 one's precision."""

    def transfer(self, source: Tensor, target: Tensor) -> None:
        """Copy between contiguous tensors of one type, without waiting. One may be in pinned host memory."""
        target.copy_(source.view_as(target), non_blocking=True)

    def take(self, table: Tensor, rows: Tensor) -> Tensor:
        """`table[rows]`, for a contiguous vector or matrix. `rows` is int32."""
        return table.index_select(0, rows)

    def put(self, table: Tensor, slots: Tensor, values: Tensor, columns: Tensor | None = None) -> None:
        """`table[slots] = values` or `table[slots, columns] = values`. All are int32; `values` is flat."""
        if columns is None:
            table[slots] = values.view(-1, *table.shape[1:])
        else:
            table[slots, columns] = values

    @abstractmethod
    def begin_step(self, token_ids: Tensor, batch: Batch, last_tokens: Tensor, lengths: Tensor) -> None:
        """Fill in `batch.positions` from `lengths`, and move `lengths` on. Slot 0 stays at 0.

        They move past a prefill row, and past the first token of a decode row: whoever accepts drafts adds
        them. That first token, at `row * width`, if negative, becomes its slot's last token; or 0, if that
        draw failed. `last_tokens` and `lengths` are int32 `[slots]`.
        """

    @abstractmethod
    def linear(
        self,
        x: Tensor | Normed,
        matrix: Matrix,
        activation: Activation | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """`activation(x @ matrix.T + bias)`. A gated activation halves the width."""

    def linears(self, x: Tensor | Normed, matrices: Sequence[Matrix]) -> Tensor:
        """The products of `x` with each matrix, side by side."""
        whole, outs = side_by_side(rows_of(x), [matrix.rows for matrix in matrices])
        for matrix, out in zip(matrices, outs, strict=True):
            self.linear(x, matrix, out=out)
        return whole

    @abstractmethod
    def logits(self, x: Tensor, matrix: Matrix, out: Tensor | None = None) -> Tensor:
        """`x @ matrix.T` in float32. It is fastest when the matrix has a multiple of 8 rows."""

    def greedy_head(self, head: Matrix, tokens: int) -> GreedyHead:
        """Like `logits` for one row, but of the first `tokens` only the largest need be right.

        The others are then smaller than it. A GPU keeps an 8-bit copy of a plain matrix for this.
        """
        return lambda x, out: self.logits(x, head, out)

    @abstractmethod
    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum, which may overwrite `residual`. `weight` is float32."""

    def after_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        epsilon: float,
        body: Callable[[Tensor | Normed], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """`add_rms_norm`, with `body` applied to the norm.

        `body` can only give it to `linear`, `linears` or `experts`, the first of which may compute it, with
        the same bits. It is for a model on one rank, since the router's bits may then follow from a timing.
        """
        normed, total = self.add_rms_norm(x, residual, weight, epsilon)
        return body(normed), total

    @abstractmethod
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
        """A whole mixture-of-experts layer. `forced`, int32 `[tokens, top_k]`, overrides the choices.

        The router reads `x`, and the experts read `inputs` if there are any. `shared` is the output of a
        shared expert that is not in the stack: it is added with the weight that one in the stack would have.
        Given the step's `batch`, no weights are read for the sake of its padding.
        """

    @abstractmethod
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
        """Apply the norms and RoPE, add `k` and `v` to the cache, and attend causally.

        The result is multiplied by the sigmoid of `gate`, shaped like `q`. May overwrite `q` and `k`.

        A wide decode row has pages for all its tokens, and attends like a prefill row. A ring has
        `window + drafts` places, so the row can be appended whole before any of its queries runs. Whatever
        lies past a query's own position, such as a rejected token, is masked by selecting.
        """

    @abstractmethod
    def convolve(self, xbc: Tensor, layer: Recurrence, cache: Cache, batch: Batch) -> Tensor:
        """The causal convolution of x, B and C, with its bias and SiLU.

        `cache["conv"]` is a ring of inputs, with position `p` at `p % places`. A row reads the three before
        it. A decode row then writes all its own, and a prefill row the last three up to its end.
        Inputs before position 0 are zeros, which a row without state writes as well.
        """

    @abstractmethod
    def ssm(self, xbc: Tensor, dt: Tensor, layer: Mamba, cache: Cache, batch: Batch) -> Tensor:
        """`y = S·C + D·x` for each token, advancing the state S. `dt` has no bias or softplus yet.

        With the `deferred` update, `cache["state"]` is S after `written_tokens` tokens. A log has the x, B
        and step (after softplus) of the later ones, with position `p` at `p % places`. Those before a row's
        position count, and were all accepted; only they may ever be written into S.

        - A decode row writes those before the last multiple of 8 up to its position, and logs its own.
        - A prefill row writes them all, scans, writes S, and sets `written_tokens` to its end.

        `written_tokens` is kept for each head and 16 rows, all equal, so a block needs only its own.
        The reference keeps the log only with drafts, and otherwise writes S every step.
        """

    @abstractmethod
    def delta_rule(self, vkq: Tensor, ab: Tensor, layer: DeltaNet, cache: Cache, batch: Batch) -> Tensor:
        """`y = S·q` for each token, after `S = exp(g)·S` and `S += sigmoid(b)·(v - S·k)·kᵀ`.

        Each head of k is first scaled to length 1, and of q to `state_size ** -0.5`. `ab` is every head's a,
        then every head's b, and `g = decay_rate·softplus(a + dt_bias)`.

        The log is as in `ssm`. Its B is k before scaling, its x is the float32 `sigmoid(b)·(v - S·k) / |k|`,
        and its step is `softplus(a + dt_bias)`.
        """

    def mamba(
        self, projected: Tensor, layer: Mamba, norm: GatedNorm, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        """`convolve`, `ssm` and `gated_norm` by group of heads. `projected` is as `shape.projection` says."""
        gate, xbc, dt = projected.split(layer.shape.projection, dim=1)
        y = self.ssm(self.convolve(xbc, layer, cache, batch), dt, layer, cache, batch)
        group_width = layer.shape.width // layer.shape.groups
        self.gated_norm(y, gate, norm.weight, group_width, norm.epsilon, out, norm.mean_square)

    def delta_net(
        self, projected: Tensor, layer: DeltaNet, norm: GatedNorm, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        """Likewise `convolve`, `delta_rule` and `norm_then_gate`."""
        assert norm.weight is not None
        gate, vkq, ab = projected.split(layer.shape.projection, dim=1)
        y = self.delta_rule(self.convolve(vkq, layer, cache, batch), ab, layer, cache, batch)
        self.norm_then_gate(y, gate, norm.weight, norm.epsilon, out)

    @abstractmethod
    def norm_then_gate(
        self, y: Tensor, gate: Tensor, weight: Tensor, epsilon: float, out: Tensor | None = None
    ) -> Tensor:
        """RMSNorm over each head of `y`, with one float32 `weight` for them all, times `silu(gate)`."""

    @abstractmethod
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
        """`y·silu(gate)`, then, given a float32 `weight`, RMSNorm over each `group_width` columns.

        For a group that spans ranks, `mean_square` turns this rank's float32 sums of squares,
        `[tokens, groups here]`, into the whole groups' mean squares, in the same shape.
        """

    @abstractmethod
    def sample(self, logits: Tensor, sampling: Sampling, slots: Tensor, positions: Tensor) -> Tensor:
        """One int32 token for each row of float32 `logits`, by Gumbel-max keyed on (seed, position, token).

        `slots` and `positions` are int32 `[rows]`. A logit of -inf forbids its token. A row with NaN or
        +inf, or with every token forbidden, gives -1.
        """

    @abstractmethod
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
        """The very tokens of `sample`, on every rank, when each has only some of the vocabulary.

        `logits` are those of the tokens from `first_token`, a multiple of 4; there may be none. It calls
        `gather` twice, or once without `top_p`, which it then ignores. It also ignores a top-k over
        `MOST_SHARDED_TOP_K`.
        """
