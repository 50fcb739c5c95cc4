"""Says whether this machine's driver, torch and compiler can serve its cards, and if not, what to change."""

import ctypes

import torch

from moray_kernels.cuda import build
from moray_kernels.options import KernelError

_OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major release of CUDA, whose minor ones all run on it


def check_host(portable: bool = False) -> None:
    """Compiles nothing, so it can come before a long download."""
    driver = driver_release()
    if driver is None:
        raise KernelError(
            "no NVIDIA driver was found: install one, give a container its GPUs (--gpus all), "
            "or use --device cpu"
        )
    if torch.version.cuda is None:
        raise KernelError(
            f"torch {torch.__version__} is built without CUDA: uninstall it and install Moray with its "
            "cuda extra (pip install '.[cuda]'), or use --device cpu"
        )
    smaller_torch = f"install a torch and a CUDA toolkit for CUDA {driver[0]}"
    _require_driver(
        driver, int(torch.version.cuda.split(".")[0]), f"torch {torch.__version__}", smaller_torch
    )
    if not torch.cuda.is_available():
        raise KernelError(
            "the driver offers no GPU: see what nvidia-smi says and what CUDA_VISIBLE_DEVICES holds, "
            "or use --device cpu"
        )
    cards = {torch.cuda.get_device_capability(n): n for n in range(torch.cuda.device_count())}
    for capability, index in cards.items():
        check_card(torch.cuda.get_device_name(index), capability)
        architecture = build.architecture_of(capability, portable)
        compiler = build.compiler_for(architecture)
        older_toolkit = f"set CUDA_HOME to a toolkit for CUDA {driver[0]}"
        _require_driver(driver, compiler.release[0], f"what {compiler} builds", older_toolkit)
        build.unbuilt(architecture)


def driver_release() -> tuple[int, int] | None:
    """The latest CUDA that the driver knows."""
    try:
        driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _require_driver(driver: tuple[int, int], major: int, user: str, otherwise: str) -> None:
    if driver[0] < major:
        newer = f" to {_OLDEST_DRIVERS[major]} or later" if major in _OLDEST_DRIVERS else ""
        raise KernelError(
            f"the NVIDIA driver runs CUDA {driver[0]}.{driver[1]} at most, and {user} needs CUDA {major}: "
            f"update the driver{newer}, or {otherwise}"
        )


def check_card(name: str, capability: tuple[int, int]) -> None:
    number = 10 * capability[0] + capability[1]
    if number < 80:
        raise KernelError(f"{name} is older than sm_80 (A100, RTX 30); use --device cpu")
    # Machine code runs on later cards of its generation, and PTX on all later cards.
    built = [target.rstrip("af").split("_") for target in torch.cuda.get_arch_list()]
    if not any(
        int(n) <= number and (kind == "compute" or int(n) // 10 == capability[0]) for kind, n in built
    ):
        raise KernelError(
            f"torch {torch.__version__} has no kernels for {name} (sm_{number}): install one for a later CUDA"
        )


if __name__ == "__main__":  # for those who must not import torch
    try:
        check_host()
    except KernelError as error:
        print(error)
        raise SystemExit(1) from None
