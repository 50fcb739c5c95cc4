"""From settings to a runner that is ready: load, size the pools, warm up and capture."""

from dataclasses import replace

import structlog
import torch

from moray_kernels import KernelError, KernelOptions, Operations, create_operations
from moray_kernels.cuda.host import check_host
from moray_worker.contract.errors import StartupError, TooLittleMemory, as_startup_error
from moray_worker.contract.settings import EngineSettings
from moray_worker.describe.metadata import Checkpoint, open_model
from moray_worker.execution.cache_moves import cache_sizes
from moray_worker.execution.engine import Engine
from moray_worker.execution.runner import Runner
from moray_worker.layers.collectives import Group
from moray_worker.scheduling.capacity import graph_capacities
from moray_worker.startup.all_reduce import choose_all_reduce
from moray_worker.startup.graphs import capture_graphs
from moray_worker.startup.loading import load_model
from moray_worker.startup.memory import (
    cap_gpu_memory,
    card_bytes_of,
    check_room_for_host_cache,
    check_room_for_weights,
    free_cache_bytes,
)
from moray_worker.startup.sizing import (
    CPU_DEFAULTS,
    GPU_DEFAULTS,
    MemoryPlan,
    add_prefix_cache,
    plan_memory,
    size_pools,
)
from moray_worker.startup.step_tuning import tune_small_steps
from moray_worker.startup.warm_up import Progress, largest_plans, warm_up

log = structlog.get_logger()

_LEAST_BYTES_WORTH_TUNING = 2**30


def choose_device(settings: EngineSettings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    with as_startup_error(KernelError):
        check_host(settings.portable_kernels)
    return torch.device("cuda", torch.cuda.current_device())


def kernel_options(settings: EngineSettings, checkpoint: Checkpoint, device: torch.device) -> KernelOptions:
    on_gpu = device.type == "cuda"
    dtype = settings.dtype if settings.dtype != "auto" else "bfloat16" if on_gpu else "float32"
    if settings.kv_cache_dtype == "bfloat16" and dtype != "bfloat16":
        raise StartupError("--kv-cache-dtype bfloat16 needs --dtype bfloat16")
    if settings.batch_invariant and not on_gpu:
        raise StartupError("--batch-invariant needs a GPU: on CPU, torch's sums depend on the batch")
    fp8_by_default = on_gpu and checkpoint.quantization.kv_cache == "fp8"
    kv_cache = settings.kv_cache_dtype
    return KernelOptions(
        dtype=getattr(torch, dtype),
        fp8_kv_cache=fp8_by_default if kv_cache == "auto" else kv_cache.startswith("fp8"),
        state_dtype=getattr(torch, settings.mamba_ssm_cache_dtype.replace("auto", "float32")),
        mamba_backend=settings.mamba_backend,
        ssu_algorithm=settings.mamba_ssu_algorithm,
        stochastic_rounding=settings.enable_mamba_cache_stochastic_rounding,
        philox_rounds=settings.mamba_cache_philox_rounds,
        fp8_activations=settings.fp8_activations,
        portable=settings.portable_kernels,
        batch_invariant=settings.batch_invariant,
        drafts=settings.speculative_config.num_speculative_tokens if settings.speculative_config else 0,
    )


def start_engine(settings: EngineSettings, operations: Operations | None = None) -> Engine:
    """An engine of one rank, in this process."""
    return Engine(start_runner(settings, operations))


def start_runner(
    settings: EngineSettings,
    operations: Operations | None = None,
    group: Group | None = None,
    progress: Progress = lambda phase, fraction: None,
) -> Runner:
    """Every rank of `group` calls this together. `operations`, if given, decide the device and types."""
    group = group or Group()
    checkpoint = open_model(settings)
    try:
        if operations is None:
            device = choose_device(settings)
            operations = create_operations(kernel_options(settings, checkpoint, device), device)
        card_bytes = card_bytes_of(operations.device, group)
        memory = plan_memory(checkpoint, settings, operations.options, group.size, card_bytes)
        return _start(settings, checkpoint, memory, operations, group, progress)
    except KernelError as error:
        raise StartupError(str(error)) from error
    except TooLittleMemory as error:
        raise StartupError(f"{error}. {memory.summary()}") from None
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"too little GPU memory for {settings.model}: free some, raise --tensor-parallel-size, or lower "
            f"--max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization. {memory.summary()}"
        ) from error


def _start(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    memory: MemoryPlan,
    operations: Operations,
    group: Group,
    progress: Progress,
) -> Runner:
    on_gpu = operations.device.type == "cuda"
    defaults = GPU_DEFAULTS if on_gpu else CPU_DEFAULTS
    wanted = memory.wanted
    if on_gpu:
        cap_gpu_memory(settings)

    if group.rank == 0 and (speculation := settings.speculative_config):
        if speculation.synthetic_acceptance_length and settings.load_format != "dummy":
            log.warning("synthetic_acceptance_length accepts wrong drafts, so the output is not the model's")
        log.info("speculative decoding", drafts=speculation.summary())
    elif group.rank == 0 and settings.load_format != "dummy" and checkpoint.has_mtp_head():
        log.info("the checkpoint has an MTP head, which is not loaded; --speculative-config can use it")
    check_room_for_weights(settings, operations.device, memory.weight_bytes)
    replace(memory, working_bytes=0).limits()  # What cannot fit even so is refused before a long load.
    model = load_model(
        checkpoint,
        operations,
        group,
        load_format=settings.load_format,
        routing=settings.routing,
        progress=progress,
    )

    if memory.shortlists:
        model.vocabulary.shortlist()
    if on_gpu and group.size > 1 and not settings.disable_custom_all_reduce:
        progress("timing the all-reduce", None)
        choose_all_reduce(group, operations, model.hidden_size)

    progress("sizing caches", None)
    free_bytes = free_cache_bytes(settings, model, wanted)
    limits = size_pools(settings, wanted, free_bytes, model.slot_bytes, model.page_bytes)
    if sizes := cache_sizes(settings, model):
        check_room_for_host_cache(settings, group)
        limits = add_prefix_cache(settings, limits, defaults, free_bytes, sizes)
    if group.rank == 0 and not settings.max_model_len and limits.max_model_len < checkpoint.max_positions:
        log.info("max_model_len is lowered to what the KV cache holds", max_model_len=limits.max_model_len)
    if group.rank == 0 and not settings.max_num_batched_tokens and limits.step_tokens < defaults.step_tokens:
        log.info("max_num_batched_tokens is lowered to fit", max_num_batched_tokens=limits.step_tokens)
    if on_gpu and not settings.enforce_eager:
        capacities = graph_capacities(limits.step_rows, limits.step_tokens, limits.widest, limits.step_draws)
        limits = replace(limits, capacities=capacities)
    caches = model.allocate_caches(limits.slots + 1, limits.pages + 1)
    runner = Runner(model, limits, caches)

    if on_gpu:  # The reference operations compile nothing.
        # Before capture, so that no workspace grows, and moves, once a graph has its address.
        warm_up(runner, progress)
    if limits.capacities:
        if model.weight_bytes >= _LEAST_BYTES_WORTH_TUNING:
            tune_small_steps(runner, progress)
        capture_graphs(runner, progress)
        for plan in largest_plans(limits):
            runner.run_alone(plan)  # Takes back the working memory, so the first request need not.
    operations.stop_tuning()
    return runner
