"""From a checkpoint to one rank's model: plan the slices, check them against the files, read them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import structlog

from moray_kernels import KernelOptions, Operations
from moray_worker.checkpoint.cuts import Encoding, tensor_names
from moray_worker.checkpoint.dummy import DummySource
from moray_worker.checkpoint.encodings import Dense, encoding_of
from moray_worker.checkpoint.gguf_files import GgufSource
from moray_worker.checkpoint.kv_scales import kv_scale_reads, with_kv_scales
from moray_worker.checkpoint.reader import Reader
from moray_worker.checkpoint.safetensors_files import SafetensorsSource
from moray_worker.checkpoint.source import Source
from moray_worker.contract.errors import StartupError
from moray_worker.describe import eagle3
from moray_worker.describe.metadata import Checkpoint, weight_files
from moray_worker.describe.spec import Eagle3Spec, Linear, MoeSpec
from moray_worker.layers.block import Block
from moray_worker.layers.collectives import Group
from moray_worker.layers.kind import Target
from moray_worker.layers.model import Model, ModelShard
from moray_worker.layers.sharding import Share
from moray_worker.layers.vocabulary import Vocabulary

_log = structlog.get_logger(__name__)


def plan_ranks(checkpoint: Checkpoint, size: int, source: Source | None = None) -> list[ModelShard]:
    """What each of `size` ranks holds, from the config alone if there is no `source`.

    Quantisers leave some matrices plain without saying so, which only the files show.
    """

    @cache
    def encoding(linear: Linear, experts: int | None) -> Encoding:
        if linear == checkpoint.spec.embedding and checkpoint.quantization.method != "gguf":
            return Dense()
        if linear.weight.startswith(eagle3.PREFIX):
            return Dense()
        names = tensor_names(linear.weight, experts)
        stacked = experts is not None and isinstance(names, str)
        names = (names,) if isinstance(names, str) else names
        if source and all(map(source.is_plain, names)):
            return Dense()
        modules = [name.removesuffix(".weight") for name in names]
        schemes = {checkpoint.quantization.scheme_of(module, stacked=stacked) for module in modules}
        if len(schemes) > 1:
            raise StartupError(f"every expert's {linear.weight} must be quantised alike")
        return encoding_of(schemes.pop())

    return [
        ModelShard(Share(checkpoint.spec, encoding, rank, size), checkpoint.drafter) for rank in range(size)
    ]


def open_weights(
    checkpoint: Checkpoint, size: int, options: KernelOptions, *, dummy: bool
) -> tuple[Source, list[ModelShard]]:
    """Where the weights are, and what each rank takes of them, checked against each other."""
    source: Source
    if dummy:
        source = DummySource()
    elif checkpoint.gguf:
        source = GgufSource(checkpoint.gguf, checkpoint.config, checkpoint.spec.norm_offset)
    else:
        source = SafetensorsSource(weight_files(checkpoint.folder), checkpoint.spec.spellings)
    if isinstance(drafter := checkpoint.drafter, Eagle3Spec):
        if isinstance(source, SafetensorsSource) and checkpoint.drafter_folder:
            source.add_files(weight_files(checkpoint.drafter_folder), drafter.model.spellings)
        checkpoint = replace(checkpoint, drafter=drafter.as_stored(source.has))
    if checkpoint.spec.tied and source.has(checkpoint.spec.head.weight):
        # A head that is stored all the same may have been trained apart from the embedding.
        checkpoint = replace(checkpoint, spec=replace(checkpoint.spec, tied=False))
    shards, kv_scales = plan_ranks(checkpoint, size, source), kv_scale_reads(checkpoint.spec, source)
    of_drafter = kv_scale_reads(drafter.model, source) if drafter else []  # It does without them.
    source.check([*shards[0].reads(), *kv_scales, *of_drafter])  # Rank 0 reads some of every tensor.
    if kv_scales and options.fp8_kv_cache:
        shards = plan_ranks(replace(checkpoint, spec=with_kv_scales(checkpoint.spec, source)), size, source)
    return source, shards


def load_model(
    checkpoint: Checkpoint,
    operations: Operations,
    group: Group,
    *,
    load_format: str = "auto",
    routing: str = "model",
    progress: Callable[[str, float | None], None] = lambda phase, fraction: None,
) -> Model:
    """Everything that can be refused is, on all ranks alike, before the first weight is read."""
    dummy, uniform = load_format == "dummy", routing == "uniform"
    source, shards = open_weights(checkpoint, group.size, operations.options, dummy=dummy)
    shard = shards[group.rank]
    spec = shard.spec
    operations.start(shard.shapes(), progress=lambda phase: progress(phase, None))
    if uniform and not dummy and group.rank == 0 and any(isinstance(b.body, MoeSpec) for b in spec.blocks):
        _log.warning("--routing uniform picks experts at random, so the output is nonsense")

    progress("loading weights", 0.0)
    target = Target(Reader(source, operations), group, uniform)
    vocabulary = Vocabulary(shard.vocabulary, target)
    blocks = []
    for block in shard.blocks:
        blocks.append(Block(block, target))
        progress("loading weights", len(blocks) / len(shard.blocks))
    return Model(
        spec=spec,
        operations=operations,
        group=group,
        vocabulary=vocabulary,
        blocks=blocks,
        final_norm=shard.final_norm.load(target),
        drafter=shard.drafter.load(target, vocabulary) if shard.drafter else None,
        weight_bytes=target.reader.loaded_bytes,
        slot_bytes=max(each.cache_bytes(operations.options, paged=False) for each in shards),
        page_bytes=max(each.cache_bytes(operations.options, paged=True) for each in shards),
    )
