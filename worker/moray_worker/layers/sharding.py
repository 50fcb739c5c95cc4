"""The one table of how every tensor is divided among ranks.

A block's first product is divided by rows and its last by columns, so one all-reduce completes it. Only
rank 0 has the last product's bias. Norms and routers are replicated.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from moray_kernels import AttentionShape, MambaShape, WeightFormat
from moray_worker.checkpoint.formats import Cut, Encoding
from moray_worker.checkpoint.joins import Join
from moray_worker.checkpoint.source import Normal, Read
from moray_worker.contract.errors import StartupError
from moray_worker.describe.spec import (
    AttentionSpec,
    BlockSpec,
    Linear,
    MambaSpec,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
)
from moray_worker.layers import ranges
from moray_worker.layers.ranges import span
from moray_worker.layers.shards import (
    AttentionShard,
    BlockShard,
    MambaShard,
    MixerShard,
    MlpShard,
    ModelShard,
    MoeShard,
    VocabularyShard,
)

_ROW_ALIGNMENT = 8
_DEPTH_ALIGNMENT = 16
_NEAR_ONE = Normal(1, 0.1)
_SMALL = Normal(0, 0.02)


@dataclass(frozen=True)
class Sharding:
    model: ModelSpec
    encoding_of: Callable[[Linear, int | None], Encoding]
    """The encoding of a matrix, or of that many experts'."""
    rank: int
    size: int

    def shard(self) -> ModelShard:
        blocks = tuple(map(self._block, self.model.blocks))
        final_norm = self._norm(self.model.final_norm, self.model.final_norm_multiplier)
        return ModelShard(self.model, self._vocabulary(), blocks, final_norm)

    def _block(self, block: BlockSpec) -> BlockShard:
        norm, body = self._norm(block.norm), block.body
        if isinstance(body, MixerSpec):
            return BlockShard(norm, self._mixer(body))
        if isinstance(body, MoeSpec):
            return BlockShard(norm, self._moe(body))
        return BlockShard(norm, self._mlp(body, self._mlp_units(body)))

    def _norm(self, name: str, multiplier: float = 1.0) -> Read:
        dummy = Normal(_NEAR_ONE.mean / multiplier, _NEAR_ONE.std / multiplier)
        return Read(name, (self.model.hidden_size,), torch.bfloat16, (), dummy)

    def _vocabulary(self) -> VocabularyShard:
        model = self.model
        rows = -(-model.vocab_size // (self.size * _ROW_ALIGNMENT)) * _ROW_ALIGNMENT
        tokens = range(model.vocab_size)[self.rank * rows : (self.rank + 1) * rows]
        embedding = self._by_rows(model.embedding, model.vocab_size, tokens)
        head = embedding
        if not model.tied:
            head = self._by_rows(replace(model.head, multiplier=1.0), model.vocab_size, tokens)
        # A quantised head is repacked for the kernels, and so cannot share the table's memory.
        shares_table = model.tied and embedding.storage.format is WeightFormat.DENSE
        padding = rows - len(tokens)
        return VocabularyShard(
            tokens=tokens,
            padded_rows=rows,
            # The extra row of zeros stands for the other ranks' tokens.
            embedding=Join("rows", (embedding,), padding + (self.size > 1)),
            head=None if shares_table else Join("rows", (head,), padding),
        )

    def _mixer(self, spec: MixerSpec) -> MixerShard:
        inputs: list[Cut] = []
        outputs: list[Cut] = []
        attention = self._attention(spec.attention, inputs, outputs) if spec.attention else None
        mamba = self._mamba(spec.mamba, inputs, outputs) if spec.mamba else None
        joins = [Join("rows", tuple(run)) for _, run in itertools.groupby(inputs, lambda cut: cut.storage)]
        joins[-1] = replace(joins[-1], padding=-sum(len(cut.rows) for cut in inputs) % _ROW_ALIGNMENT)
        joinable = all(
            cut.storage == outputs[0].storage and not cut.storage.has_row_scales for cut in outputs
        )
        products = (Join("columns", tuple(outputs)),) if joinable else tuple(outputs)
        return MixerShard(tuple(joins), products, attention, mamba)

    def _attention(self, spec: AttentionSpec, inputs: list[Cut], outputs: list[Cut]) -> AttentionShard:
        heads, kv_heads = self._heads(spec.heads, spec.kv_heads, "attention")
        size = spec.head_size
        inputs.append(self._by_rows(spec.query, spec.heads * size, span(heads, size)))
        for linear in spec.key, spec.value:
            inputs.append(self._by_rows(linear, spec.kv_heads * size, span(kv_heads, size)))
        outputs.append(self._by_columns(spec.output, spec.heads * size, span(heads, size)))
        shape = AttentionShape(
            heads=len(heads), kv_heads=len(kv_heads), head_size=size, scale=spec.scale, window=spec.window
        )
        sinks = _part(spec.sinks, (spec.heads,), heads, Normal(0, 1)) if spec.sinks else None
        return AttentionShard(shape=shape, rope=spec.rope, sinks=sinks)

    def _mamba(self, spec: MambaSpec, inputs: list[Cut], outputs: list[Cut]) -> MambaShard:
        heads, groups = self._heads(spec.heads, spec.groups, "Mamba")
        width, group_width = spec.heads * spec.head_size, spec.groups * spec.state_size
        channels = width + 2 * group_width
        x = span(heads, spec.head_size)
        xbc = (x, span(groups, spec.state_size, width), span(groups, spec.state_size, width + group_width))
        segments = (x, *(span(part, 1, width) for part in xbc), span(heads, 1, width + channels))
        for rows, multiplier in zip(segments, spec.segment_multipliers, strict=True):
            linear = replace(spec.input, multiplier=spec.input.multiplier * multiplier)
            inputs.append(self._by_rows(linear, width + channels + spec.heads, rows))
        outputs.append(self._by_columns(spec.output, width, x))
        bias = spec.conv_bias
        return MambaShard(
            spec=spec,
            shape=MambaShape(
                heads=len(heads), head_size=spec.head_size, groups=len(groups), state_size=spec.state_size
            ),
            first_head=heads.start,
            conv_weight=tuple(
                _part(spec.conv_weight, (channels, 1, 4), part, Normal(0, 0.4)) for part in xbc
            ),
            conv_bias=tuple(_part(bias, (channels,), part, _SMALL) for part in xbc) if bias else (),
            a_log=_part(spec.a_log, (spec.heads,), heads, Normal(1, 0.7)),
            skip=_part(spec.skip, (spec.heads,), heads, _NEAR_ONE),
            dt_bias=_part(spec.dt_bias, (spec.heads,), heads, Normal(-4, 1)),
            norm=_part(spec.norm, (width,), x, _NEAR_ONE) if spec.norm else None,
        )

    def _heads(self, heads: int, groups: int, kind: str) -> ranges.Heads:
        if self.size > heads:
            raise StartupError(
                f"{heads} {kind} heads cannot be divided among {self.size} ranks; "
                "lower --tensor-parallel-size"
            )
        return ranges.split_heads(heads, groups, self.rank, self.size)

    def _mlp_units(self, spec: MlpSpec, experts: int | None = None) -> range:
        block = self.encoding_of(spec.down, experts).storage.column_unit
        if spec.width < block * self.size:
            raise StartupError(
                f"the {spec.width} columns of {spec.down.weight}, in blocks of {block}, cannot be divided "
                f"among {self.size} ranks; lower --tensor-parallel-size"
            )
        unit = max(block, _DEPTH_ALIGNMENT) if spec.width >= _DEPTH_ALIGNMENT * self.size else block
        return ranges.split_width(spec.width, unit, self.rank, self.size)

    def _mlp(self, spec: MlpSpec, units: range, experts: int | None = None) -> MlpShard:
        down = self._by_columns(spec.down, spec.width, units, experts)
        if spec.gate:
            gate, up = (self._by_rows(linear, spec.width, units, experts) for linear in (spec.gate, spec.up))
        elif spec.gate_rows == "first_half":
            halves = units, span(units, 1, spec.width)
            gate, up = (self._by_rows(spec.up, 2 * spec.width, half, experts) for half in halves)
        else:
            rows_each = 1 if spec.activation.kind == "relu_squared" else 2
            up = self._by_rows(spec.up, spec.width * rows_each, span(units, rows_each), experts)
            return MlpShard(up, down, spec.activation)
        if gate.storage != up.storage and experts is None and spec.activation.kind == "silu_gated":
            return MlpShard(up, down, spec.activation, gate)
        return MlpShard(Join("interleaved", (gate, up)), down, spec.activation)

    def _moe(self, spec: MoeSpec) -> MoeShard:
        units = self._mlp_units(spec.expert, spec.experts)
        stack = [self._mlp(spec.expert, units, spec.experts)]
        shared = self._mlp(spec.shared, self._mlp_units(spec.shared)) if spec.shared else None
        if spec.shared and shared and _stacks_with(spec.shared, shared, spec.expert, stack[0]):
            starts = range(0, spec.shared.width, spec.expert.width)
            stack += [self._mlp(spec.shared, span(units, 1, start)) for start in starts]
            shared = None
        up = Join("experts", tuple(part.up for part in stack))
        down = Join("experts", tuple(part.down for part in stack))
        dtype = torch.float32 if spec.float32_router else torch.bfloat16
        hidden = self.model.hidden_size

        def bias(name: str | None) -> Read | None:
            return Read(name, (spec.experts,), dtype, (), _SMALL) if name else None

        return MoeShard(
            spec=spec,
            router=Read(spec.router.weight, (spec.experts, hidden), dtype, (), Normal(0, hidden**-0.5)),
            router_bias=bias(spec.router.bias),
            selection_bias=bias(spec.selection_bias),
            experts=MlpShard(up, down, spec.expert.activation),
            stacked_shared=len(stack) - 1,
            shared=shared,
        )

    def _by_rows(self, linear: Linear, total: int, rows: range, experts: int | None = None) -> Cut:
        hidden = self.model.hidden_size
        return Cut(linear, self.encoding_of(linear, experts), (total, hidden), rows, range(hidden), experts)

    def _by_columns(self, linear: Linear, total: int, columns: range, experts: int | None = None) -> Cut:
        hidden, encoding = self.model.hidden_size, self.encoding_of(linear, experts)
        counted_once = linear if self.rank == 0 else replace(linear, bias=None)
        return Cut(counted_once, encoding, (hidden, total), range(hidden), columns, experts)


def _part(name: str, shape: tuple[int, ...], part: range, dummy: Normal) -> Read:
    return Read(name, shape, torch.bfloat16, (part,), dummy)


def _stacks_with(shared: MlpSpec, shared_shard: MlpShard, routed: MlpSpec, routed_shard: MlpShard) -> bool:
    """Whether a shared expert can be cut into experts like the routed ones, which saves two products."""
    return (
        shared.width % routed.width == 0
        and shared.activation == routed.activation
        and shared.down.bias is None  # Each slice would add it.
        and shared_shard.gate is None
        and shared_shard.up.storage == routed_shard.up.storage
        and shared_shard.down.storage == routed_shard.down.storage
    )
