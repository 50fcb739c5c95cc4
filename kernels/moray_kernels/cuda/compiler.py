"""Finds an nvcc that can build for a target."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from moray_kernels.options import KernelError

_INSTALL = "install Moray with its cuda extra, which brings one: pip install '.[cuda]'"


@dataclass(frozen=True)
class Compiler:
    nvcc: Path
    banner: str
    """All that `nvcc --version` prints."""
    release: tuple[int, int]
    targets: frozenset[int]
    """Such as 80 and 120."""

    @property
    def home(self) -> Path:
        return self.nvcc.parents[1]

    def __str__(self) -> str:
        return f"{self.nvcc} (CUDA {self.release[0]}.{self.release[1]})"


def find_compiler(target: int) -> Compiler:
    """The first that knows `sm_{target}`, so an old toolkit does not hide a newer one."""
    too_old = None
    for compiler in filter(None, map(_ask, _installed())):
        if target in compiler.targets:
            return compiler
        too_old = too_old or compiler
    if too_old:
        raise KernelError(
            f"{too_old} cannot build for sm_{target}: set CUDA_HOME to a toolkit that can, or {_INSTALL}"
        )
    raise KernelError(f"nvcc was not found: set CUDA_HOME to a CUDA toolkit, or {_INSTALL}")


def require_host_compiler() -> None:
    if not os.environ.get("NVCC_CCBIN") and not shutil.which("g++"):
        raise KernelError("g++ was not found, and nvcc needs it: install it, as with `apt install g++`")


def _installed() -> Iterator[str]:
    """NVIDIA's wheel comes before the system's toolkit, since its version follows torch's."""
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    places = (*(f"{home}/bin/nvcc" for home in homes), *_in_wheel(), "nvcc", "/usr/local/cuda/bin/nvcc")
    return filter(None, map(shutil.which, places))


@functools.cache
def _in_wheel() -> list[str]:
    wheels = metadata.distributions(name="nvidia-cuda-nvcc")
    return [str(file.locate()) for wheel in wheels for file in wheel.files or () if file.name == "nvcc"]


@functools.cache
def _ask(nvcc: str) -> Compiler | None:
    """None if it does not answer as nvcc does."""
    banner, codes = (
        subprocess.run([nvcc, flag], capture_output=True, text=True, check=False).stdout
        for flag in ("--version", "--list-gpu-code")
    )
    release = re.search(r"release (\d+)\.(\d+)", banner)
    targets = frozenset(map(int, re.findall(r"sm_(\d+)", codes)))
    return Compiler(Path(nvcc), banner, (int(release[1]), int(release[2])), targets) if release else None
