"""From a checkpoint to one rank's model: plan the slices, check them against the files, read them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import structlog

from moray_kernels import Operations, WeightFormat
from moray_worker.checkpoint.dummy import DummySource
from moray_worker.checkpoint.formats import tensor_names
from moray_worker.checkpoint.loader import Loader
from moray_worker.checkpoint.metadata import Checkpoint, weight_files
from moray_worker.checkpoint.safetensors_files import SafetensorsSource
from moray_worker.checkpoint.source import Source
from moray_worker.collectives import Group
from moray_worker.errors import StartupError
from moray_worker.layers.block import Block
from moray_worker.layers.sharding import Sharding
from moray_worker.layers.shards import ModelShard
from moray_worker.layers.spec import Linear, MoeSpec
from moray_worker.layers.vocabulary import Vocabulary
from moray_worker.models.model import Model

_log = structlog.get_logger(__name__)


def plan_ranks(checkpoint: Checkpoint, size: int) -> list[ModelShard]:
    """What each of `size` ranks holds, from the config alone."""

    @cache
    def format_of(linear: Linear, experts: int | None) -> WeightFormat:
        names = tensor_names(linear.weight, experts)
        modules = [name.removesuffix(".weight") for name in ([names] if isinstance(names, str) else names)]
        methods = set(map(checkpoint.quantization.method_of, modules))
        if len(methods) > 1:
            raise StartupError(f"every expert's {linear.weight} must be quantised alike")
        return WeightFormat(methods.pop() or "dense")

    return [Sharding(checkpoint.spec, format_of, rank, size).shard() for rank in range(size)]


def plan_model(checkpoint: Checkpoint, rank: int, size: int) -> ModelShard:
    return plan_ranks(checkpoint, size)[rank]


def load_model(
    checkpoint: Checkpoint,
    operations: Operations,
    group: Group,
    *,
    load_format: str = "auto",
    quantization: str | None = None,
    routing: str = "model",
    progress: Callable[[str, float | None], None] = lambda phase, fraction: None,
) -> Model:
    """Everything that can be refused is, on all ranks alike, before the first weight is read."""
    checkpoint.quantization.check_flag(quantization)
    dummy, uniform = load_format == "dummy", routing == "uniform"
    source: Source = DummySource() if dummy else SafetensorsSource(weight_files(checkpoint.folder))
    if checkpoint.spec.tied and source.has(checkpoint.spec.head.weight):
        # A head that is stored all the same may have been trained apart from the embedding.
        checkpoint = replace(checkpoint, spec=replace(checkpoint.spec, tied=False))
    spec = checkpoint.spec
    shards = plan_ranks(checkpoint, group.size)
    source.check(shards[0].reads())  # Rank 0 reads some of every tensor.
    shard = shards[group.rank]
    operations.start(shard.cache_shapes(), progress=lambda phase: progress(phase, None))
    if uniform and not dummy and group.rank == 0 and any(isinstance(b.body, MoeSpec) for b in spec.blocks):
        _log.warning("--routing uniform picks experts at random, so the output is nonsense")

    progress("loading weights", 0.0)
    loader = Loader(source, operations)
    vocabulary = Vocabulary(shard.vocabulary, loader, group, spec.vocab_size)
    blocks = []
    for index, block in enumerate(shard.blocks):
        blocks.append(
            Block(block, loader, group, epsilon=spec.norm_epsilon, index=index, uniform_routing=uniform)
        )
        progress("loading weights", len(blocks) / len(shard.blocks))
    final_norm = loader.vector(shard.final_norm) * spec.final_norm_multiplier
    return Model(
        spec=spec,
        operations=operations,
        vocabulary=vocabulary,
        blocks=blocks,
        final_norm=final_norm,
        weight_bytes=loader.loaded_bytes,
        slot_bytes=max(each.slot_bytes(operations.options) for each in shards),
        page_bytes=max(each.page_bytes(operations.options) for each in shards),
    )
