"""Says which part of a step each kernel's time belongs to, and what this card can do at best."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

PARTS = ("experts", "dense", "ssm", "attention", "sampling", "collectives", "rest", "idle")

# The first part with a word in the kernel's name.
_WORDS = {
    "experts": ("route_kernel", "combine_kernel", "::up_kernel", "::down_kernel"),
    "ssm": (
        "simple_",
        "vertical_",
        "horizontal_",
        "deferred_",
        "scan_",
        "convolve_",
        "delta_",
        "settle_",
        "gated_norm",
        "norm_then_gate",
        "selective_state",
    ),
    "attention": ("append_", "attend_", "unroll_"),
    "dense": (
        "direct::",
        "tiled::",
        "dense::",
        "large::",
        "single::",
        "shortlist_",
        "activate_",
        "gemm",
        "gemv",
        "nvjet",
        "cublas",
        "cutlass",
    ),
    "sampling": ("sample_",),
    "collectives": ("nccl", "exchange_"),
}
_ENDS_STEP = "sample_weigh"  # Every draw launches it once.


class Launch(NamedTuple):
    name: str
    start: float
    end: float


def trace(work: Callable[[], object]) -> list[Launch]:
    """All that the GPU does during `work`, in seconds."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        work()
        torch.cuda.synchronize()
    events = (event for event in profiler.events() or () if event.device_type == DeviceType.CUDA)
    return [Launch(event.name, event.time_range.start / 1e6, event.time_range.end / 1e6) for event in events]


def seconds_by_part(launches: Iterable[Launch], steps: int) -> dict[str, float]:
    """The mean of the last `steps` steps, each of which ends with its sampling.

    Kernels overlap, so each is charged from the end of the one before it.
    """
    ordered = sorted(launches, key=lambda launch: launch.end)
    ends = [index for index, launch in enumerate(ordered) if _ENDS_STEP in launch.name]
    seconds = dict.fromkeys(PARTS, 0.0)
    before, in_experts = ordered[ends[-steps - 1]].end, False
    for launch in ordered[ends[-steps - 1] + 1 : ends[-1] + 1]:
        part = _part_of(launch.name)
        in_experts ^= part == "experts"  # the products between routing and combining
        seconds["idle"] += max(0.0, launch.start - before)
        seconds["experts" if in_experts else part] += launch.end - max(launch.start, before)
        before = launch.end
    return {part: seconds[part] / steps for part in PARTS}


def _part_of(name: str) -> str:
    return next((part for part, words in _WORDS.items() if any(word in name for word in words)), "rest")


class Ceilings(NamedTuple):
    bytes_a_second: float
    flops_a_second: float

    def least_seconds(self, moved_bytes: float, flops: float) -> float:
        return max(moved_bytes / self.bytes_a_second, flops / self.flops_a_second)


def measure_ceilings(device: torch.device) -> Ceilings:
    """cuBLAS on a large square in bfloat16, and a plain read of 2 GiB, or of less beside a model."""
    square = torch.randn((8192, 8192), dtype=torch.bfloat16, device=device)
    flops_a_second = 2 * len(square) ** 3 / _best_seconds(lambda: square @ square)
    block_bytes = min(2 << 30, torch.cuda.mem_get_info(device)[0] // 2)
    block = torch.randn(block_bytes // 4, device=device)
    return Ceilings(block.nbytes / _best_seconds(block.sum), flops_a_second)


def _best_seconds(work: Callable[[], object]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for mark in marks:
        work()
        mark.record()
    torch.cuda.synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / 1000
