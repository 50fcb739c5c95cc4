"""Measures how much memory is left for the caches."""

import gc
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from moray_worker.contract.errors import StartupError, TooLittleMemory
from moray_worker.contract.settings import EngineSettings
from moray_worker.execution.runner import Runner
from moray_worker.layers.collectives import Group
from moray_worker.layers.model import Model
from moray_worker.scheduling.capacity import graph_capacities
from moray_worker.scheduling.pools import Limits
from moray_worker.startup.warm_up import empty_plan, largest_plans, largest_wide_plans, padding_plan

# For what torch does not count: the CUDA context, kernels loaded later, and the graphs themselves.
_UNCOUNTED_BYTES = 2**30


def cap_gpu_memory(settings: EngineSettings) -> None:
    """Makes torch refuse what a card of --gpu-memory-limit-gib would refuse."""
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(_card_bytes(settings, total) / total)


def card_bytes_of(device: torch.device, group: Group) -> int | None:
    """Of the smallest card, so that all ranks plan steps of one size."""
    if device.type != "cuda":
        return None
    return int(group.all_reduce(torch.tensor([torch.cuda.mem_get_info(device)[1]], device="cpu"), "min"))


def usable_bytes(settings: EngineSettings, card_bytes: int | None, size: int = 1) -> int:
    """For a rank's weights, working memory and caches: on an idle card, or, given None, on this host."""
    if card_bytes is None:
        return _available_host_bytes() // size
    return int(_card_bytes(settings, card_bytes) * settings.gpu_memory_utilization) - _UNCOUNTED_BYTES


def check_room_for_weights(settings: EngineSettings, device: torch.device, weight_bytes: int) -> None:
    """Refuses before a long load, which on CPU could end with the system killing the process."""
    if device.type == "cuda":
        room = _gpu_room(settings)
        advice = "free some, or raise --tensor-parallel-size or --gpu-memory-utilization"
    else:
        room, advice = _available_host_bytes(), "use a GPU or a smaller model"
    if weight_bytes > room:
        raise TooLittleMemory(
            f"too little memory: the weights need {weight_bytes / 2**30:.1f} GiB on each rank, and "
            f"{max(room, 0) / 2**30:.1f} GiB of {'GPU' if device.type == 'cuda' else 'host'} memory "
            f"can be used; {advice}"
        )


def check_room_for_host_cache(settings: EngineSettings, group: Group) -> None:
    room = _available_host_bytes() / 2**30
    if settings.cpu_cache_size > room:
        raise StartupError(f"--cpu-cache-size is more than the {room:.1f} GiB of host memory that is free")
    if settings.cpu_cache_size:
        group.barrier()  # Every rank looks before any takes its share.


def free_cache_bytes(settings: EngineSettings, model: Model, wanted: Limits) -> int:
    """The least that any rank has left, so that all ranks size their pools alike."""
    if model.operations.device.type == "cuda":
        working = _working_bytes(model, wanted)
        free = _gpu_room(settings) - working
    else:
        free = _available_host_bytes() // model.group.size
    return int(model.group.all_reduce(torch.tensor([free], device="cpu"), "min"))


def _working_bytes(model: Model, wanted: Limits) -> int:
    """The runner's buffers, the largest eager step, and the graphs' pool, found by trial."""
    # The trial steps use only slot 0 and page 0.
    capacities = graph_capacities(wanted.step_rows, wanted.step_tokens, wanted.widest, wanted.step_draws)
    limits = replace(wanted, pages=1, capacities=capacities)
    runner = Runner(model, limits, model.allocate_caches(1, 1))
    eager, graphed = largest_plans(wanted), [empty_plan(capacities[-1]), padding_plan(wanted.step_rows)]
    graphed += largest_wide_plans(wanted)
    for plan in eager + graphed:
        runner.run_alone(plan)  # Tuning takes memory that later steps do not need.
    peaks = 0
    for plans in (eager, graphed):
        before = _settled_bytes()
        torch.cuda.reset_peak_memory_stats()
        for plan in plans:
            runner.run_alone(plan)
        peaks += torch.cuda.max_memory_reserved() - before
    with_runner = _settled_bytes()
    del runner
    return peaks + with_runner - _settled_bytes()


def _gpu_room(settings: EngineSettings) -> int:
    allowed = usable_bytes(settings, torch.cuda.mem_get_info()[1]) - _settled_bytes()
    return min(allowed, _free_gpu_bytes() - _UNCOUNTED_BYTES)


def _free_gpu_bytes() -> int:
    """Where the card shares the host's memory, CUDA counts cached files as used, though they give way."""
    is_unified = torch.cuda.get_device_properties().is_integrated
    return _available_host_bytes() if is_unified else torch.cuda.mem_get_info()[0]


def _settled_bytes() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def _card_bytes(settings: EngineSettings, total: int) -> int:
    return min(total, int(settings.gpu_memory_limit_gib * 2**30)) if settings.gpu_memory_limit_gib else total


def _available_host_bytes() -> int:
    return min(psutil.virtual_memory().available, _available_container_bytes())


def _available_container_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Under a cgroup v2 limit, which /proc/meminfo does not show. Cached files give way, so do not count."""
    try:
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return max(0, int((cgroup / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    except (OSError, ValueError, KeyError):  # No such group, or its limit is "max".
        return sys.maxsize
