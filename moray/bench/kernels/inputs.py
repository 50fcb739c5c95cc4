"""Random layers and inputs, made on the device. The kernels' tests use them too."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moray_kernels import (
    PAGE_TOKENS,
    Activation,
    DeltaNet,
    DeltaNetShape,
    Experts,
    Mamba,
    MambaShape,
    Operations,
    Routing,
    WeightFormat,
    Weights,
)

GPU = torch.device("cuda", 0)


def normal(*shape: int, device: torch.device = GPU, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=device).to(dtype)


def random_fp4(
    weight_format: WeightFormat, *shape: int, bias: bool = False, device: torch.device = GPU
) -> Weights:
    """MXFP4 or NVFP4, scaled so that products of unit inputs are about unit size."""
    *outer, depth = shape

    def random_bytes(low: int, high: int, count: int) -> Tensor:
        return torch.randint(low, high, (*outer, count), dtype=torch.uint8, device=device)

    biases = normal(*outer, device=device).float() if bias else None
    codes = random_bytes(0, 256, depth // 2)
    if weight_format is WeightFormat.MXFP4:
        top = 127 - round(math.log2(depth) / 2)
        return Weights(weight_format, codes, random_bytes(top - 3, top, depth // 32), bias=biases)
    row_scales = (torch.rand(outer, device=device) + 0.5) * depth**-0.5 / 300
    return Weights(weight_format, codes, random_bytes(80, 127, depth // 16), row_scales, bias=biases)


def random_experts(
    backends: Sequence[Operations],
    weight_format: WeightFormat,
    experts: int,
    top_k: int,
    shared: int,
    hidden: int,
    width: int,
    gated: bool = False,
    draw: Callable[..., Weights] = random_fp4,
) -> list[Experts]:
    """The same layer for each backend: like gpt-oss's for MXFP4, else Qwen's if `gated`, else Nemotron's."""
    device, gpt_oss = backends[0].device, weight_format is WeightFormat.MXFP4
    gated = gated or gpt_oss
    up = draw(weight_format, experts + shared, width * (1 + gated), hidden, bias=gpt_oss, device=device)
    down = draw(weight_format, experts + shared, hidden, width, bias=gpt_oss, device=device)
    router = (
        normal(experts, hidden, device=device, dtype=torch.bfloat16 if gated else torch.float32) / hidden**0.5
    )
    bias = normal(experts, device=device, dtype=torch.float32) / 10
    routing = Routing(top_k=top_k, shared=shared)
    activation = Activation("clamped_swiglu", limit=2.0) if gpt_oss else Activation("silu_gated")
    if not gated:
        routing = Routing(top_k=top_k, shared=shared, scoring="sigmoid", selection_bias=bias / 5, scale=2.5)
    return [
        Experts(
            router=backend.prepare_router(router, bias if gpt_oss else None),
            routing=routing,
            up=backend.prepare(up),
            down=backend.prepare(down),
            activation=activation if gated else Activation("relu_squared"),
        )
        for backend in backends
    ]


def random_mamba(shape: MambaShape, device: torch.device = GPU, **changes: Any) -> Mamba:
    def vector(*size: int) -> Tensor:
        return normal(*size, device=device, dtype=torch.float32)

    tensors: dict[str, Any] = {
        "conv_weight": vector(shape.conv_channels, 4) / 2,
        "conv_bias": vector(shape.conv_channels),
        "decay_rate": -vector(shape.heads).exp(),
        "skip": vector(shape.heads),
        "dt_bias": vector(shape.heads) - 3,
    }
    return Mamba(shape=shape, layer=3, first_head=5, **tensors | changes)


def random_delta_net(shape: DeltaNetShape, device: torch.device = GPU) -> DeltaNet:
    like = random_mamba(MambaShape(**vars(shape)), device)
    shared = {name: value for name, value in vars(like).items() if name not in ("shape", "skip")}
    return DeltaNet(shape=shape, **shared)


def shuffled_page_table(slots: int, tokens: int, device: torch.device = GPU) -> Tensor:
    """For slots 1 to `slots`; it uses pages 1 to `slots * ceil(tokens / 16)`."""
    pages = math.ceil(tokens / PAGE_TOKENS)
    table = torch.randperm(slots * pages, device=device).view(slots, pages) + 1
    return torch.cat((torch.zeros_like(table[:1]), table)).int()
