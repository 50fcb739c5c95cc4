"""One rank's part of a model, as data: which slices it reads, and how it joins them. Needs no weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from moray_kernels import AttentionShape, KernelOptions, MambaShape
from moray_worker.checkpoint.formats import Cut
from moray_worker.checkpoint.joins import Join
from moray_worker.checkpoint.reader import parts_in, reads_in
from moray_worker.checkpoint.source import Read
from moray_worker.describe.spec import ActivationSpec, MambaSpec, ModelSpec, MoeSpec, RopeSpec
from moray_worker.layers.footprint import held_bytes, table_bytes


@dataclass(frozen=True, kw_only=True)
class AttentionShard:
    shape: AttentionShape
    rope: RopeSpec | None
    sinks: Read | None


@dataclass(frozen=True, kw_only=True)
class MambaShard:
    spec: MambaSpec
    shape: MambaShape
    first_head: int
    conv_weight: tuple[Read, ...]
    conv_bias: tuple[Read, ...]
    a_log: Read
    skip: Read
    dt_bias: Read
    norm: Read | None


@dataclass(frozen=True)
class MixerShard:
    inputs: tuple[Join, ...]
    """Their rows, end to end, are q, k and v, then z, x, B, C and dt. One, unless their formats differ."""
    outputs: tuple[Cut | Join, ...]
    """Their columns, end to end, are attention's and then Mamba's. One, unless they cannot be joined."""
    attention: AttentionShard | None
    mamba: MambaShard | None


@dataclass(frozen=True)
class MlpShard:
    up: Cut | Join
    down: Cut | Join
    activation: ActivationSpec
    gate: Cut | None = None
    """Only if it differs in format from `up`, which otherwise holds it."""


@dataclass(frozen=True, kw_only=True)
class MoeShard:
    spec: MoeSpec
    router: Read
    router_bias: Read | None
    selection_bias: Read | None
    experts: MlpShard
    stacked_shared: int
    """How many experts at the end of the stack are slices of the shared one."""
    shared: MlpShard | None
    """The shared expert, if it does not fit the stack."""


@dataclass(frozen=True)
class BlockShard:
    norm: Read
    body: MixerShard | MlpShard | MoeShard


@dataclass(frozen=True, kw_only=True)
class VocabularyShard:
    tokens: range
    padded_rows: int
    """The head's rows, the same on every rank."""
    embedding: Join
    head: Join | None
    """None if the embedding table's own memory serves."""


@dataclass(frozen=True)
class ModelShard:
    spec: ModelSpec
    vocabulary: VocabularyShard
    blocks: tuple[BlockShard, ...]
    final_norm: Read

    def reads(self) -> Iterator[Read]:
        return reads_in((self.vocabulary, self.blocks, self.final_norm))

    def cache_shapes(self) -> list[AttentionShape | MambaShape]:
        mixers = [block.body for block in self.blocks if isinstance(block.body, MixerShard)]
        return [part.shape for mixer in mixers for part in (mixer.attention, mixer.mamba) if part]

    def weight_bytes(self, dtype: torch.dtype, *, on_gpu: bool = True) -> int:
        """What this rank will hold, with plain matrices in `dtype`."""
        parts = parts_in((self.vocabulary.head, self.blocks, self.final_norm))
        table = table_bytes(self.vocabulary.embedding, dtype)
        return table + sum(held_bytes(part, dtype, on_gpu=on_gpu) for part in parts)

    def slot_bytes(self, options: KernelOptions) -> int:
        return self._entry_bytes(options, paged=False)

    def page_bytes(self, options: KernelOptions) -> int:
        return self._entry_bytes(options, paged=True)

    def _entry_bytes(self, options: KernelOptions, *, paged: bool) -> int:
        layouts = (shape.cache_layout(options) for shape in self.cache_shapes())
        return sum(layout.entry_bytes for layout in layouts if layout.paged == paged)
