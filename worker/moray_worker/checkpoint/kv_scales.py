"""The scales that publishers calibrate so that keys and values fit an FP8 cache."""

import math
from dataclasses import replace

import torch

from moray_worker.checkpoint.source import Normal, Read, Source
from moray_worker.contract.errors import StartupError
from moray_worker.describe.spec import AttentionSpec, Linear, MixerSpec, ModelSpec


def kv_scale_reads(spec: ModelSpec, source: Source) -> list[Read]:
    mixers = [block.body for block in spec.blocks if isinstance(block.body, MixerSpec)]
    attentions = [each for mixer in mixers for each in mixer.branches if isinstance(each, AttentionSpec)]
    return [read for attention in attentions for read in _reads(attention, source) if read]


def with_kv_scales(spec: ModelSpec, source: Source) -> ModelSpec:
    """The cache has no scales, so keys and values are made smaller, and queries and outputs larger."""
    blocks = list(spec.blocks)
    for index, block in enumerate(blocks):
        if isinstance(mixer := block.body, MixerSpec):
            branches = [_rescaled(b, source) if isinstance(b, AttentionSpec) else b for b in mixer.branches]
            blocks[index] = replace(block, body=MixerSpec(tuple(branches)))
    return replace(spec, blocks=tuple(blocks))


def _reads(attention: AttentionSpec, source: Source) -> list[Read | None]:
    """ModelOpt keeps a scale under its projection, and compressed-tensors under the attention module."""
    reads: list[Read | None] = []
    for letter, linear in ("k", attention.key), ("v", attention.value):
        projection = linear.weight.removesuffix(".weight")
        names = (f"{module}.{letter}_scale" for module in (projection, projection.rpartition(".")[0]))
        name = next(filter(source.has, names), None)
        reads.append(Read(name, (), torch.float32, (), Normal(1, 0)) if name else None)
    return reads


def _rescaled(attention: AttentionSpec, source: Source) -> AttentionSpec:
    key, value = (_power_of_two(read, source) if read else 1.0 for read in _reads(attention, source))
    if attention.norms:  # They would undo a factor, and they keep the keys in range. A gate must not get one.
        key = 1.0

    def times(linear: Linear, factor: float) -> Linear:
        return replace(linear, multiplier=linear.multiplier * factor)

    output = replace(times(attention.output, value), bias_multiplier=1 / value)
    query, value_linear = times(attention.query, key), times(attention.value, 1 / value)
    return replace(
        attention, query=query, key=times(attention.key, 1 / key), value=value_linear, output=output
    )


def _power_of_two(read: Read, source: Source) -> float:
    """Rounded up to one, so that folding it into weights loses nothing."""
    scale = float(source.read(read, torch.device("cpu")))
    if not 1e-9 < scale < 1e9:
        raise StartupError(f"tensor {read.name} is {scale}, which cannot be a scale")
    return float(2.0 ** math.ceil(math.log2(scale)))
