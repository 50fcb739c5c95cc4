"""Moray's operations: plain PyTorch references, and CUDA kernels that give the same results."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from moray_kernels.batch import Batch, PrefillRow
from moray_kernels.caches import (
    PAGE_TOKENS,
    AttentionShape,
    Cache,
    CacheLayout,
    CacheShape,
    DeltaNetShape,
    MambaShape,
    features_layout,
)
from moray_kernels.normed import Normed
from moray_kernels.operations import GreedyHead, Operations, side_by_side
from moray_kernels.options import KernelError, KernelOptions
from moray_kernels.parameters import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    GatedNorm,
    HeadNorms,
    Mamba,
    Rope,
    Routing,
    Sampling,
)
from moray_kernels.reference import ReferenceOperations
from moray_kernels.shapes import ExpertsShape, NormShape, ProductShape, Shape
from moray_kernels.weights import Matrix, WeightFormat, Weights, round_to_fp8

__all__ = [
    "PAGE_TOKENS",
    "Activation",
    "Attention",
    "AttentionShape",
    "Batch",
    "Cache",
    "CacheLayout",
    "CacheShape",
    "DeltaNet",
    "DeltaNetShape",
    "Experts",
    "ExpertsShape",
    "GatedNorm",
    "GreedyHead",
    "HeadNorms",
    "KernelError",
    "KernelOptions",
    "Mamba",
    "MambaShape",
    "Matrix",
    "NormShape",
    "Normed",
    "Operations",
    "PrefillRow",
    "ProductShape",
    "ReferenceOperations",
    "Rope",
    "Routing",
    "Sampling",
    "Shape",
    "WeightFormat",
    "Weights",
    "build_kernels",
    "check_gpu_limits",
    "create_operations",
    "features_layout",
    "round_to_fp8",
    "side_by_side",
]


def create_operations(options: KernelOptions, device: torch.device) -> Operations:
    """The CUDA kernels on a GPU, and the reference operations on a CPU."""
    if device.type != "cuda":
        return ReferenceOperations(options, device)
    from moray_kernels.cuda.operations import CudaOperations

    return CudaOperations(options, device)


def check_gpu_limits(shapes: Iterable[Shape], options: KernelOptions) -> None:
    """Refuse, with a KernelError, what the CUDA kernels would refuse on every card. Needs no GPU."""
    from moray_kernels.cuda.limits import check_limits

    check_limits(shapes, options, has_copy_engine=True)


def build_kernels(architectures: Sequence[str]) -> list[Path]:
    """Compile every kernel for each architecture (`sm_80`, `sm_90a`, ...) into the cache. Needs no GPU."""
    from moray_kernels.cuda.build import build_all

    return [path for architecture in architectures for path in build_all(architecture).values()]
