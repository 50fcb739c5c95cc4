"""Compiles each CUDA source into a shared library, in a cache keyed on everything that shapes it."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from moray_kernels.options import KernelError

SOURCES = Path(__file__).parent / "sources"
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_ARCHITECTURE = re.compile(r"sm_(\d{2,3})a?")


def cache_folder() -> Path:
    if chosen := os.environ.get("MORAY_KERNEL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moray" / "kernels"


def architecture_of(capability: tuple[int, int], portable: bool = False) -> str:
    return f"sm_{capability[0]}{capability[1]}" + ("a" if capability == (9, 0) and not portable else "")


def find_nvcc() -> str:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
    for candidate in (*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"):
        if found := shutil.which(candidate):
            return found
    raise KernelError(
        "nvcc was not found: install the CUDA toolkit (12.4 or later), and put it on PATH or set CUDA_HOME"
    )


def _target_flags(architecture: str) -> list[str]:
    match = _ARCHITECTURE.fullmatch(architecture)
    if not match or int(match[1]) < 80:
        raise KernelError(f"Moray's kernels need sm_80 or later (sm_80, sm_89, sm_90a), not {architecture!r}")
    if architecture == "sm_90a":
        return ["-gencode=arch=compute_90a,code=sm_90a", "-DMORAY_HOPPER"]
    if architecture == "sm_90":  # exactly an A100's code, so that Hopper can test it
        return ["-gencode=arch=compute_80,code=sm_90"]
    return [f"-gencode=arch=compute_{match[1]},code=sm_{match[1]}"]


@functools.cache
def _toolchain(nvcc: str) -> str:
    try:
        import tvm_ffi
    except ImportError as error:
        raise KernelError("the GPU kernels need the cuda extra: pip install 'moray-serve[cuda]'") from error
    version = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    return f"{version} {tvm_ffi.__version__}"


def _with_headers(source: Path) -> set[Path]:
    headers = ((source.parent / name).resolve() for name in _INCLUDE.findall(source.read_text("utf-8")))
    return {source}.union(*map(_with_headers, headers))


def library_path(source: Path, architecture: str) -> Path:
    digest = hashlib.sha256(f"{_toolchain(find_nvcc())} {_flags(architecture)}".encode())
    for file in sorted(_with_headers(source.resolve())):
        digest.update(file.read_bytes())
    return cache_folder() / architecture / f"{source.stem}-{digest.hexdigest()[:16]}.so"


def _flags(architecture: str) -> list[str]:
    host = "-Xcompiler=-fPIC,-fvisibility=hidden"
    return ["-std=c++17", "-O1", "-shared", "--expt-relaxed-constexpr", host, *_target_flags(architecture)]


def build(source: Path, architecture: str) -> Path:
    """The library for one source, compiled now if the cache lacks it."""
    library = library_path(source, architecture)
    if library.exists():
        return library
    from tvm_ffi import libinfo

    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # The lock saves other ranks the work; the rename means that nobody sees half a file.
        with (
            FileLock(library.with_suffix(".lock")),
            tempfile.TemporaryDirectory(dir=library.parent) as folder,
        ):
            if library.exists():
                return library
            built = Path(folder, library.name)
            includes = (libinfo.find_include_path(), libinfo.find_dlpack_include_path())
            command = [find_nvcc(), *_flags(architecture), *(f"-I{path}" for path in includes), str(source)]
            command += [f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi", "-o", str(built)]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode:
                log = library.with_suffix(".log")
                log.write_text(result.stdout + result.stderr)
                raise KernelError(f"nvcc could not compile {source.name} for {architecture}; see {log}")
            built.replace(library)
    except OSError as error:
        raise KernelError(f"cannot write the kernel cache ({error}); set MORAY_KERNEL_CACHE") from error
    return library


def build_all(architecture: str, progress: Callable[[str], None] = lambda _: None) -> dict[str, Path]:
    """Every source's library, by the source's name."""
    sources = sorted(SOURCES.rglob("*.cu"))
    if missing := sum(not library_path(source, architecture).exists() for source in sources):
        progress(f"compiling {missing} kernel files for {architecture}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        libraries = pool.map(lambda source: build(source, architecture), sources)
        return {source.stem: library for source, library in zip(sources, libraries, strict=True)}
