"""Random layers and batches for kernel tests, on any device."""

import functools
import math

import torch

from moray_kernels import (
    PAGE_TOKENS,
    Activation,
    AttentionShape,
    Experts,
    KernelOptions,
    Mamba,
    MambaShape,
    ReferenceOperations,
    Routing,
    Sampling,
    WeightFormat,
    Weights,
    create_operations,
)

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)

NEMOTRON_MAMBA = MambaShape(heads=64, head_size=64, groups=8, state_size=128)
FALCON_MAMBA = MambaShape(heads=24, head_size=128, groups=1, state_size=256)
NEMOTRON_ATTENTION = AttentionShape(heads=32, kv_heads=2, head_size=128, scale=128**-0.5)
FALCON_ATTENTION = AttentionShape(heads=12, kv_heads=2, head_size=128, scale=128**-0.5)
GPT_OSS_ATTENTION = AttentionShape(heads=64, kv_heads=8, head_size=64, scale=1 / 8)


@functools.cache
def kernels(**options):
    return create_operations(KernelOptions(**options), GPU)


def reference(device=GPU, **options):
    return ReferenceOperations(KernelOptions(**{"dtype": torch.float32} | options), device)


def normal(*shape, device=GPU, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def column_slice(rows, width, device=GPU):
    """Random values amid NaN, as a slice of a wider tensor."""
    wide = torch.full((rows, math.ceil(width / 8) * 8 + 16), torch.nan, dtype=torch.bfloat16, device=device)
    return wide[:, 8 : 8 + width].normal_()


def assert_close(actual, expected, tolerance=2**-7):
    """No element is off by more than `tolerance` of its own size plus its row's root mean square."""
    assert actual.shape == expected.shape
    actual, expected = actual.double(), expected.double()
    allowed = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt() + 1e-30
    errors = ((actual - expected).abs() / allowed).nan_to_num(math.inf)
    worst = errors.max().item()
    assert worst <= tolerance, (
        f"{(errors > tolerance).sum()} errors up to {worst} from {(errors > tolerance).nonzero()[0].tolist()}"
    )


def random_weights(weight_format, *shape, bias=False, block=None, offsets=False, device=GPU):
    """Scaled so that products of unit inputs are about unit size."""
    *outer, depth = shape

    def random_bytes(low, high, count):
        return torch.randint(low, high, (*outer, count), dtype=torch.uint8, device=device)

    biases = normal(*outer, device=device).float() if bias else None
    if weight_format is WeightFormat.DENSE:
        return Weights(weight_format, normal(*shape, device=device) * depth**-0.5, bias=biases)
    if weight_format is WeightFormat.FP8:
        values = (normal(*shape, device=device) ** 3 * 4).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = 2.0 ** -random_bytes(0, 4, depth // 32).float() if block else None
        return Weights(
            weight_format, values, scales, torch.full(outer, depth**-0.5 / 10, device=device), biases
        )
    if weight_format in (WeightFormat.INT4, WeightFormat.INT8):
        four_bit = weight_format.is_four_bit
        codes = random_bytes(0, 256, depth // 2) if four_bit else random_bytes(0, 256, depth).view(torch.int8)
        scales = (
            normal(*outer, depth // (block or 32), device=device) * depth**-0.5 / (5 if four_bit else 70)
        ).float()
        shifts = (normal(*scales.shape, device=device) * depth**-0.5 / 4).float() if offsets else None
        return Weights(weight_format, codes, scales, bias=biases, offsets=shifts)
    codes = random_bytes(0, 256, depth // 2)
    if weight_format is WeightFormat.MXFP4:
        top = 127 - round(math.log2(depth) / 2)
        return Weights(weight_format, codes, random_bytes(top - 3, top, depth // 32), bias=biases)
    row_scales = (torch.rand(outer, device=device) + 0.5) * depth**-0.5 / 300
    return Weights(weight_format, codes, random_bytes(80, 127, depth // 16), row_scales, bias=biases)


# experts, top_k, shared experts, hidden size, expert width
EXPERT_SHAPES = {
    "gpt-oss-20b": (32, 4, 0, 2880, 2880),
    "gpt-oss-120b": (128, 4, 0, 2880, 2880),
    "nemotron": (128, 6, 2, 2688, 1856),
}


def random_experts(backends, weight_format, experts, top_k, shared, hidden, width):
    """The same layer for each backend: like gpt-oss's for MXFP4, else like Nemotron's."""
    device, gpt_oss = backends[0].device, weight_format is WeightFormat.MXFP4
    up = random_weights(
        weight_format, experts + shared, width * (1 + gpt_oss), hidden, bias=gpt_oss, device=device
    )
    down = random_weights(weight_format, experts + shared, hidden, width, bias=gpt_oss, device=device)
    router = (
        normal(experts, hidden, device=device, dtype=torch.bfloat16 if gpt_oss else torch.float32)
        / hidden**0.5
    )
    bias = normal(experts, device=device, dtype=torch.float32) / 10
    routing = Routing(top_k=top_k, shared=shared)
    if not gpt_oss:
        routing = Routing(top_k=top_k, shared=shared, scoring="sigmoid", selection_bias=bias / 5, scale=2.5)
    return [
        Experts(
            router=backend.prepare_router(router, bias if gpt_oss else None),
            routing=routing,
            up=backend.prepare(up),
            down=backend.prepare(down),
            activation=Activation("clamped_swiglu", limit=2.0) if gpt_oss else Activation("relu_squared"),
        )
        for backend in backends
    ]


def random_mamba(shape, device=GPU, **changes):
    def vector(*size):
        return normal(*size, device=device, dtype=torch.float32)

    tensors = {
        "conv_weight": vector(shape.conv_channels, 4) / 2,
        "conv_bias": vector(shape.conv_channels),
        "decay_rate": -vector(shape.heads).exp(),
        "skip": vector(shape.heads),
        "dt_bias": vector(shape.heads) - 3,
    }
    return Mamba(shape=shape, layer=3, first_head=5, **tensors | changes)


def poisoned_cache(shape, backend, entries):
    """Nothing that a sequence did not write may reach its results."""
    cache = shape.cache_layout(backend.options).allocate(entries, backend.device)
    for tensor in cache.values():
        tensor[1:].view(torch.uint8).fill_(255)  # NaN in every floating-point type
    return cache


def shuffled_page_table(slots, tokens, device=GPU):
    """For slots 1 to `slots`; it uses pages 1 to `slots * ceil(tokens / 16)`."""
    pages = math.ceil(tokens / PAGE_TOKENS)
    table = torch.randperm(slots * pages, device=device).view(slots, pages) + 1
    return torch.cat((torch.zeros_like(table[:1]), table)).int()


def sampling_settings(rows, device, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """A different seed for each of `rows` slots."""
    return Sampling(
        temperature=torch.full((rows,), float(temperature), device=device),
        top_k=torch.full((rows,), top_k, dtype=torch.int32, device=device),
        top_p=torch.full((rows,), float(top_p), device=device),
        min_p=torch.full((rows,), float(min_p), device=device),
        seed=torch.arange(rows, device=device) * 0x123456789AB - 2**62,
    )
