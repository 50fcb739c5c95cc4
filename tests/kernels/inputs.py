"""Random layers and batches for kernel tests, with those that `moray bench kernels` shares."""

import functools
import math
from unittest.mock import patch

import torch
from torch.nn.functional import pad

from moray.bench.kernels.checks import relative_errors
from moray.bench.kernels.inputs import GPU as GPU
from moray.bench.kernels.inputs import normal as normal
from moray.bench.kernels.inputs import random_delta_net as random_delta_net
from moray.bench.kernels.inputs import random_experts as experts_drawn_by
from moray.bench.kernels.inputs import random_fp4
from moray.bench.kernels.inputs import random_mamba as random_mamba
from moray.bench.kernels.inputs import shuffled_page_table as shuffled_page_table
from moray.bench.kernels.shapes import EXPERT_SHAPES as EXPERT_SHAPES
from moray.bench.kernels.shapes import FALCON_ATTENTION as FALCON_ATTENTION
from moray.bench.kernels.shapes import FALCON_MAMBA as FALCON_MAMBA
from moray.bench.kernels.shapes import GPT_OSS_ATTENTION as GPT_OSS_ATTENTION
from moray.bench.kernels.shapes import NEMOTRON_ATTENTION as NEMOTRON_ATTENTION
from moray.bench.kernels.shapes import NEMOTRON_MAMBA as NEMOTRON_MAMBA
from moray.bench.kernels.shapes import QWEN_27B_ATTENTION as QWEN_27B_ATTENTION
from moray.bench.kernels.shapes import QWEN_35B_ATTENTION as QWEN_35B_ATTENTION
from moray_kernels import (
    Batch,
    KernelOptions,
    MambaShape,
    ReferenceOperations,
    Sampling,
    WeightFormat,
    Weights,
    create_operations,
)

CPU = torch.device("cpu")


@functools.cache
def kernels(**options):
    return create_operations(KernelOptions(**options), GPU)


def reference(device=GPU, **options):
    return ReferenceOperations(KernelOptions(**{"dtype": torch.float32} | options), device)


def recurrent_kernels(operations, shape):
    return operations.mamba_kernels if isinstance(shape, MambaShape) else operations.delta_net_kernels


def forced_update(operations, shape, update):
    return patch.object(recurrent_kernels(operations, shape), "forced", update)


def random_weights(weight_format, *shape, bias=False, block=None, offsets=False, group=32, device=GPU):
    """Scaled so that products of unit inputs are about unit size. A `group`'s blocks have the same scale."""
    if weight_format in (WeightFormat.MXFP4, WeightFormat.NVFP4):
        return random_fp4(weight_format, *shape, bias=bias, device=device)
    *outer, depth = shape

    def random_bytes(low, high, count):
        return torch.randint(low, high, (*outer, count), dtype=torch.uint8, device=device)

    def grouped(blocks):
        return blocks[..., :: group // 32].repeat_interleave(group // 32, dim=-1)[..., : blocks.shape[-1]]

    biases = normal(*outer, device=device).float() if bias else None
    if weight_format is WeightFormat.DENSE:
        return Weights(weight_format, normal(*shape, device=device) * depth**-0.5, bias=biases)
    if weight_format is WeightFormat.FP8:
        values = (normal(*shape, device=device) ** 3 * 4).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = grouped(random_bytes(1, 256, depth // 32) / 256) if block else None
        return Weights(
            weight_format, values, scales, torch.full(outer, depth**-0.5 / 10, device=device), biases
        )
    four_bit = weight_format.is_four_bit
    codes = random_bytes(0, 256, depth // 2) if four_bit else random_bytes(0, 256, depth).view(torch.int8)
    scales = (
        normal(*outer, depth // (block or 32), device=device) * depth**-0.5 / (5 if four_bit else 70)
    ).float()
    shifts = grouped(normal(*scales.shape, device=device) * depth**-0.5 / 4).float() if offsets else None
    return Weights(weight_format, codes, grouped(scales), bias=biases, offsets=shifts)


random_experts = functools.partial(experts_drawn_by, draw=random_weights)


def column_slice(rows, width, device=GPU):
    """Random values amid NaN, as a slice of a wider tensor."""
    wide = torch.full((rows, math.ceil(width / 8) * 8 + 16), torch.nan, dtype=torch.bfloat16, device=device)
    return wide[:, 8 : 8 + width].normal_()


def assert_close(actual, expected, tolerance=2**-7):
    """No element is off by more than `tolerance` of its own size plus its row's root mean square."""
    assert actual.shape == expected.shape
    errors = relative_errors(actual, expected)
    worst = errors.max().item()
    assert worst <= tolerance, (
        f"{(errors > tolerance).sum()} errors up to {worst} from {(errors > tolerance).nonzero()[0].tolist()}"
    )


def poisoned_cache(shape, backend, entries):
    """Nothing that a sequence did not write may reach its results."""
    cache = shape.cache_layout(backend.options).allocate(entries, backend.device)
    for tensor in cache.values():
        tensor[1:].view(torch.uint8).fill_(255)  # NaN in every floating-point type
    return cache


def tokens_in(batch):
    prefill = 0 if batch.prefill_rows is None else int(batch.prefill_rows[:, 2].sum())
    return batch.decode_rows * batch.width + prefill


def with_empty_rows(batch, decode_rows, prefill_rows):
    """For a batch that has prefill rows. The step must have a token for each decode row."""
    empty = batch.slots.new_tensor([[0, tokens_in(batch), 0, 0, 0]] * prefill_rows)
    slots, positions = (pad(each, (0, decode_rows)) for each in (batch.slots, batch.positions))
    return Batch(slots, positions, batch.page_table, torch.cat((batch.prefill_rows, empty)))


def with_padding(x, tokens):
    return pad(x, (0, 0, 0, tokens), value=torch.nan)


def sampling_settings(rows, device, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """A different seed for each of `rows` slots."""
    return Sampling(
        temperature=torch.full((rows,), float(temperature), device=device),
        top_k=torch.full((rows,), top_k, dtype=torch.int32, device=device),
        top_p=torch.full((rows,), float(top_p), device=device),
        min_p=torch.full((rows,), float(min_p), device=device),
        seed=torch.arange(rows, device=device) * 0x123456789AB - 2**62,
    )
