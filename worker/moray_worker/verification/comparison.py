"""Runs the text through both paths, holding only one block's weights at a time.

The reference takes the whole text in one float32 pass. The fast path takes it as a server would: two
prefill chunks, then decode steps. Each block is judged on the reference's input, so that its error is its
own; a second run, on the fast path's own hidden state, gives the logits that a user would get.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moray_kernels import PAGE_TOKENS, AttentionShape, Batch, KernelOptions, Operations, ReferenceOperations
from moray_worker.checkpoint.reader import Reader
from moray_worker.describe.metadata import Checkpoint
from moray_worker.layers.block import Block, BlockShard
from moray_worker.layers.collectives import Group
from moray_worker.layers.kind import Target
from moray_worker.layers.moe import MoeShard
from moray_worker.layers.vocabulary import Vocabulary
from moray_worker.startup.loading import open_weights

# Enough for the deferred state update to write twice.
_DECODE_STEPS = 20
_ROWS_AT_ONCE = 16384
# Where two experts tie for a token, rounding decides, and either choice is right.
_EXCUSED_TIES = 2


@dataclass(frozen=True)
class Part:
    """A token's error is the length of the difference between the outputs, relative to the reference's."""

    name: str
    is_mixer: bool
    has_attention: bool
    prefill_error: float
    """The root mean square over the tokens, as is `decode_error`."""
    decode_error: float
    worst_error: float
    reference_is_finite: bool


@dataclass(frozen=True)
class Outcome:
    agreement: float
    """The share of positions at which both paths find the same token likeliest."""
    perplexity: float
    reference_perplexity: float


class _Reference(ReferenceOperations):
    """Rounds each block's normed input as the fast path does, so that both routers see the same numbers."""

    def __init__(self, fast: Operations) -> None:
        options = KernelOptions(dtype=torch.float32, fp8_kv_cache=fast.options.fp8_kv_cache)
        super().__init__(options, fast.device)
        self._fast_dtype = fast.options.dtype

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        normed, total = super().add_rms_norm(x, residual, weight, epsilon)
        return normed.to(self._fast_dtype).float(), total


class Comparison:
    def __init__(
        self, checkpoint: Checkpoint, fast: Operations, token_ids: list[int], *, dummy: bool
    ) -> None:
        source, [self._shard] = open_weights(checkpoint, 1, fast.options, dummy=dummy)
        fast.start(self._shard.shapes())
        self._fast = Target(Reader(source, fast), Group())
        self._reference = Target(Reader(source, _Reference(fast)), Group())
        self._dtype, self._spec = fast.options.dtype, self._shard.spec
        self._tokens = torch.tensor(token_ids, dtype=torch.int32, device=fast.device)
        prefill = len(token_ids) - _DECODE_STEPS
        self._chunks = [prefill * 2 // 3, prefill - prefill * 2 // 3, *[1] * _DECODE_STEPS]
        self.outcome: Outcome | None = None
        """Set once `parts` has ended."""

    def parts(self) -> Iterator[Part]:
        update, residual = Vocabulary(self._shard.vocabulary, self._fast).embed(self._tokens), None
        hidden = self._reference_embedding()
        yield _measure("embedding", update, hidden)
        for shard in self._shard.blocks:
            given = hidden.to(self._dtype)
            block = Block(shard, self._reference)
            expected, _ = self._run(block, given.float(), None, [len(given)])
            del block
            block = Block(shard, self._fast)
            actual, _ = self._run(block, given, None, self._chunks)
            update, residual = self._run(block, update, residual, self._chunks)
            del block
            hidden = hidden + expected
            yield _measure(_name(shard), actual, expected, shard)

        vocabulary, given = Vocabulary(self._shard.vocabulary, self._fast), hidden.to(self._dtype)
        expected = self._reference_logits(given.float())
        yield _measure("output head", self._logits(vocabulary, given, None), expected)
        logits = self._logits(vocabulary, update, residual)
        agreement = float((logits.argmax(-1) == expected.argmax(-1)).float().mean())
        self.outcome = Outcome(agreement, self._perplexity(logits), self._perplexity(expected))

    def _run(
        self, block: Block, update: Tensor, residual: Tensor | None, chunks: list[int]
    ) -> tuple[Tensor, Tensor]:
        pages, device = -(-len(update) // PAGE_TOKENS), update.device
        page_table = torch.tensor([[0] * pages, range(pages, 0, -1)], dtype=torch.int32, device=device)
        caches = [layout.allocate(pages + 1 if layout.paged else 2, device) for layout in block.cache_layouts]
        results, start = [], 0
        for length in chunks:
            rows = ([(1, start)], []) if length == 1 else ([], [(1, start, length)])
            own = slice(start, start + length)
            own_residual = None if residual is None else residual[own].clone()
            batch = Batch.from_rows(*rows, page_table)
            results.append(block.forward(update[own].clone(), own_residual, caches, batch))
            start += length
        updates, residuals = zip(*results, strict=True)
        return torch.cat(updates), torch.cat(residuals)

    def _final_norm(self, target: Target, update: Tensor, residual: Tensor | None) -> Tensor:
        norm = self._shard.final_norm
        return target.reader.operations.add_rms_norm(update, residual, norm.load(target), norm.epsilon)[0]

    def _logits(self, vocabulary: Vocabulary, update: Tensor, residual: Tensor | None) -> Tensor:
        pieces = self._final_norm(self._fast, update, residual).split(self._chunks)
        return torch.cat([vocabulary.logits(piece)[:, : self._spec.vocab_size] for piece in pieces])

    def _float32_rows(self, *, head: bool) -> Iterator[tuple[int, Tensor]]:
        """The embedding or the head, a slice at a time: whole, it could outweigh a quantised model."""
        vocabulary = self._shard.vocabulary
        [cut] = ((vocabulary.head if head else None) or vocabulary.embedding).cuts
        for start in cut.rows[::_ROWS_AT_ONCE]:
            rows = cut.rows[start : start + _ROWS_AT_ONCE]
            yield start, self._reference.reader.weights(replace(cut, rows=rows)).dequantize()

    def _reference_embedding(self) -> Tensor:
        hidden = torch.zeros((len(self._tokens), self._spec.hidden_size), device=self._tokens.device)
        for start, rows in self._float32_rows(head=False):
            here = (self._tokens >= start) & (self._tokens < start + len(rows))
            hidden[here] = rows[self._tokens[here] - start]
        return hidden

    def _reference_logits(self, hidden: Tensor) -> Tensor:
        normed = self._final_norm(self._reference, hidden, None)
        return torch.cat([normed @ rows.T for _, rows in self._float32_rows(head=True)], dim=1)

    def _perplexity(self, logits: Tensor) -> float:
        return float(torch.nn.functional.cross_entropy(logits[:-1], self._tokens[1:].long()).double().exp())


def _measure(name: str, actual: Tensor, expected: Tensor, shard: BlockShard | None = None) -> Part:
    sizes = expected.norm(dim=1)
    # Where a token's output nearly cancels, the usual size is the fair measure.
    errors = (actual.float() - expected).norm(dim=1) / sizes.clamp(min=max(float(sizes.median()), 1e-30))
    body = shard.body if shard else None
    if isinstance(body, MoeShard) and errors.isfinite().all():
        errors[errors.topk(_EXCUSED_TIES).indices] = errors.median()
    prefill, decode = (float(e.square().mean().sqrt()) for e in errors.tensor_split([-_DECODE_STEPS]))
    branches, is_finite = body.branches if body else (), bool(expected.isfinite().all())
    has_attention = any(isinstance(branch.shape, AttentionShape) for branch in branches)
    return Part(name, bool(branches), has_attention, prefill, decode, float(errors.max()), is_finite)


def _name(shard: BlockShard) -> str:
    layer = re.findall(r"\.(\d+)\.", shard.norm.weight.names[0])[0]
    return f"layer {layer} {shard.body.name}"
