"""The state update of `--mamba-backend flashinfer`."""

import hashlib
import importlib.util
import os
import sysconfig
import warnings
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from moray_kernels.caches import MambaShape
from moray_kernels.cuda import build
from moray_kernels.cuda.card import Card
from moray_kernels.cuda.compiler import Compiler
from moray_kernels.options import KernelError, KernelOptions
from moray_kernels.parameters import Mamba

ALGORITHMS = ("simple", "vertical", "horizontal")
_HORIZONTAL_RATIOS = (1, 2, 4, 8, 16, 32, 64)


def obstacle(algorithm: str, shape: MambaShape, has_copy_engine: bool) -> str | None:
    """Why FlashInfer's `algorithm` cannot update this shape, if it cannot."""
    if algorithm != "simple" and not has_copy_engine:
        return "it needs a Hopper GPU or a later one"
    if algorithm == "vertical" and shape.head_size < 48:
        return f"it needs heads at least 48 wide, not {shape.head_size}"
    if algorithm == "horizontal" and (shape.head_size % 64 or shape.head_size > 256):
        return f"it needs a head width of 64, 128, 192 or 256, not {shape.head_size}"
    if algorithm == "horizontal" and shape.heads // shape.groups not in _HORIZONTAL_RATIOS:
        return f"it needs a power of two of heads in a group, not {shape.heads // shape.groups}"
    return None


def lend_toolchain(compiler: Compiler) -> None:
    """FlashInfer compiles its own modules, and looks only for a system's toolkit and a `ninja` on PATH."""
    os.environ["CUDA_HOME"] = str(compiler.home)
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    runtime = compiler.home / "lib" / f"libcudart.so.{compiler.release[0]}"
    if not runtime.exists():
        return
    # It links to `-lcudart -lcuda`, and NVIDIA's wheels have nothing under those names.
    loaded = Path("/proc/self/maps").read_text().split()
    driver = next(path for path in loaded if "/libcuda.so" in path)
    folder = (
        build.cache_folder() / "flashinfer" / hashlib.sha256(f"{runtime} {driver}".encode()).hexdigest()[:16]
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, library in (("libcudart.so", runtime), ("libcuda.so", driver)):
        with suppress(FileExistsError):
            (folder / name).symlink_to(library)
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, (os.environ.get("LIBRARY_PATH"), str(folder))))


class FlashInferUpdate:
    def __init__(self, card: Card, options: KernelOptions) -> None:
        self._rounds = options.rounding_rounds
        # FlashInfer takes one seed a launch, so it advances on the device, where a graph's replay sees it.
        self._seed = torch.zeros(1, dtype=torch.int64, device=card.device)
        if options.mamba_backend == "flashinfer":
            if not importlib.util.find_spec("flashinfer"):
                raise KernelError("--mamba-backend flashinfer needs the cuda extra: pip install '.[cuda]'")
            lend_toolchain(build.compiler_for(card.architecture))
            with warnings.catch_warnings(record=True):  # Dozens, about kernels that Moray never calls.
                importlib.import_module("flashinfer.mamba")

    def __call__(
        self, algorithm: str, xbc: Tensor, dt: Tensor, y: Tensor, layer: Mamba, state: Tensor, slots: Tensor
    ) -> None:
        from flashinfer.mamba import selective_state_update

        shape = layer.shape
        parts = xbc.split((shape.width, *2 * [shape.groups * shape.state_size]), dim=1)
        x, b, c = (part.clone() if part.data_ptr() % 128 else part for part in parts)  # as `vertical` needs

        def for_each_row(per_head: Tensor) -> Tensor:
            return per_head[..., None].expand(*per_head.shape, shape.head_size)

        # It refuses more rows than slots, which padding can cause.
        for first in range(0, len(xbc), len(state)):
            rows = slice(first, first + len(state))
            selective_state_update(
                state,
                x[rows].unflatten(1, (shape.heads, -1)),
                for_each_row(dt[rows].float()),
                layer.decay_rate[:, None, None].expand(-1, shape.head_size, shape.state_size),
                b[rows].unflatten(1, (shape.groups, -1)),
                c[rows].unflatten(1, (shape.groups, -1)),
                for_each_row(layer.skip),
                dt_bias=for_each_row(layer.dt_bias),
                dt_softplus=True,
                state_batch_indices=slots[rows],
                out=y[rows].unflatten(1, (shape.heads, -1)),
                rand_seed=self._seed.add_(1) if self._rounds else None,
                philox_rounds=self._rounds,
                algorithm=algorithm,
            )
