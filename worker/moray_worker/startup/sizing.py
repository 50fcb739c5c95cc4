"""What a rank's memory will hold, and how the rest is divided between the slot pool and the page pool.

It is all arithmetic on the config: `moray plan` shows it, and a start relies on it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from moray_kernels import KernelOptions
from moray_worker.contract.errors import StartupError, TooLittleMemory
from moray_worker.contract.settings import EngineSettings
from moray_worker.describe.metadata import Checkpoint
from moray_worker.layers.model import ModelShard
from moray_worker.scheduling.invariance import PROMPT_CUT
from moray_worker.scheduling.pools import PAGE_TOKENS, CacheSizes, Limits, pages_for
from moray_worker.startup.loading import plan_ranks
from moray_worker.startup.memory import usable_bytes

_GIB = 2**30
_SPARE_SLOTS_A_SEQUENCE = 4
_USUAL_CONTEXT = 32768
_PROMPT_TOKENS_BESIDE_DECODES = 4096
# Attention's and cuBLAS's own workspaces, and the graphs' pool.
_GPU_WORKSPACE_BYTES = 384 << 20
# The logits, and the two copies that logprobs take. One of several ranks also keeps its own share apart.
_LOGIT_COPIES = 3
_SHARE_FOR_SPEED = 1 / 32  # Of the caches' room: the most that larger steps and a shortlist may take.


@dataclass(frozen=True)
class Defaults:
    sequences: int
    step_tokens: int
    kv_cache_tokens: int | None  # None takes all the memory that is left.


GPU_DEFAULTS = Defaults(sequences=512, step_tokens=8192, kv_cache_tokens=None)
_ROOMY_DEFAULTS = replace(GPU_DEFAULTS, step_tokens=16384)
_LEAST_DEFAULTS = replace(GPU_DEFAULTS, sequences=16, step_tokens=1024)
CPU_DEFAULTS = Defaults(sequences=32, step_tokens=512, kv_cache_tokens=16384)


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """Bytes are those of the rank that needs most."""

    settings: EngineSettings
    size: int
    wanted: Limits
    usable_bytes: int
    weight_bytes: int
    working_bytes: int
    """An estimate. A server on a GPU measures it once the weights are loaded."""
    slot_bytes: int
    page_bytes: int
    shortlists: bool = False
    """Whether the working memory has a coarse copy of the head, for a lone greedy row."""

    @property
    def cache_bytes(self) -> int:
        return self.usable_bytes - self.weight_bytes - self.working_bytes

    def limits(self) -> Limits:
        """The pools of a server with these settings. Raises TooLittleMemory as it would."""
        return size_pools(self.settings, self.wanted, self.cache_bytes, self.slot_bytes, self.page_bytes)

    def sequences_of(self, tokens: int) -> int:
        """How many sequences of that length fit at once, if the pools are divided to suit."""
        room = self.cache_bytes - self.slot_bytes - self.page_bytes  # Slot 0 and page 0.
        return max(0, room // max(1, self.slot_bytes + pages_for(tokens) * self.page_bytes))

    def summary(self) -> str:
        return (
            f"`moray plan` gives, for each rank at --tensor-parallel-size {self.size}: "
            f"{self.usable_bytes / _GIB:.2f} GiB usable, {self.weight_bytes / _GIB:.2f} GiB of weights, "
            f"about {self.working_bytes / _GIB:.2f} GiB of working memory, "
            f"{self.slot_bytes / 2**20:.1f} MiB of state a sequence and "
            f"{self.page_bytes / PAGE_TOKENS / 2**10:.1f} KiB of KV a token"
        )


def plan_memory(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    options: KernelOptions,
    size: int,
    card_bytes: int | None,
    shards: list[ModelShard] | None = None,
) -> MemoryPlan:
    """For `size` ranks, each on a GPU with `card_bytes` of memory, or, given None, on this host's CPU."""
    on_gpu = card_bytes is not None
    shards = shards or plan_ranks(checkpoint, size)
    plan = MemoryPlan(
        settings=settings,
        size=size,
        wanted=wanted_limits(settings, GPU_DEFAULTS if on_gpu else CPU_DEFAULTS, checkpoint.max_positions),
        usable_bytes=usable_bytes(settings, card_bytes, size),
        weight_bytes=max(shard.weight_bytes(options.dtype, on_gpu=on_gpu) for shard in shards),
        working_bytes=0,
        slot_bytes=max(shard.cache_bytes(options, paged=False) for shard in shards),
        page_bytes=max(shard.cache_bytes(options, paged=True) for shard in shards),
    )
    if not on_gpu:
        return plan

    def step_bytes(defaults: Defaults) -> int:
        limits = wanted_limits(settings, defaults, checkpoint.max_positions)
        return _working_bytes(shards[0], size, limits, options.dtype)

    slots, pages = _fewest(settings, plan.wanted)
    least_pools = (slots + 1) * plan.slot_bytes + (pages + 1) * plan.page_bytes
    room = plan.cache_bytes - _GPU_WORKSPACE_BYTES - least_pools
    # Half, since a step's bytes are an estimate, and larger pools are of use too.
    lean, shortlist_bytes = _shrunk_defaults(step_bytes, room // 2), shards[0].vocabulary.shortlist_bytes
    lean_bytes, roomy_bytes = step_bytes(lean), step_bytes(_ROOMY_DEFAULTS) + shortlist_bytes
    is_roomy = roomy_bytes - lean_bytes < _SHARE_FOR_SPEED * (room - lean_bytes)
    defaults, working_bytes = (_ROOMY_DEFAULTS, roomy_bytes) if is_roomy else (lean, lean_bytes)
    return replace(
        plan,
        wanted=wanted_limits(settings, defaults, checkpoint.max_positions),
        working_bytes=working_bytes + _GPU_WORKSPACE_BYTES,
        shortlists=is_roomy and shortlist_bytes > 0,
    )


def _shrunk_defaults(step_bytes: Callable[[Defaults], int], room: int) -> Defaults:
    """Halves the sequences or the step's tokens, whichever saves more, until a step fits or nothing helps."""
    defaults = GPU_DEFAULTS
    while step_bytes(defaults) > room:
        smaller = min(
            replace(defaults, sequences=max(defaults.sequences // 2, _LEAST_DEFAULTS.sequences)),
            replace(defaults, step_tokens=max(defaults.step_tokens // 2, _LEAST_DEFAULTS.step_tokens)),
            key=step_bytes,
        )
        if step_bytes(smaller) == step_bytes(defaults):
            break
        defaults = smaller
    return defaults


def _fewest(settings: EngineSettings, wanted: Limits) -> tuple[int, int]:
    """The slots and pages below which a start is refused."""
    pages = wanted.pages if settings.kv_cache_tokens else pages_for(settings.max_model_len or 1)
    return settings.max_num_seqs or 1, pages


def _working_bytes(shard: ModelShard, size: int, limits: Limits, dtype: torch.dtype) -> int:
    """The widest block's activations in the largest step, the logits, and the page table."""
    widest = 4 * shard.spec.hidden_size + max(block.body.activations for block in shard.blocks)
    logits = (_LOGIT_COPIES * size + (size > 1)) * limits.step_draws * shard.vocabulary.padded_rows
    page_table = limits.slots * pages_for(limits.max_model_len)
    return limits.step_tokens * widest * dtype.itemsize + 4 * (logits + page_table)


def wanted_limits(settings: EngineSettings, defaults: Defaults, model_positions: int) -> Limits:
    """The limits if memory were no object."""
    if (settings.max_model_len or 0) > model_positions and not settings.allow_long_max_model_len:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the model's {model_positions} positions; "
            "lower it, or pass --allow-long-max-model-len"
        )
    longest = settings.max_model_len or model_positions
    step_tokens = settings.max_num_batched_tokens or defaults.step_tokens
    if settings.batch_invariant and step_tokens < PROMPT_CUT:
        raise StartupError(f"--batch-invariant needs --max-num-batched-tokens of at least {PROMPT_CUT}")
    slots = settings.max_num_seqs or min(defaults.sequences, step_tokens)
    pages = slots * pages_for(longest)
    if settings.kv_cache_tokens:
        pages = pages_for(settings.kv_cache_tokens)
        if pages < pages_for(settings.max_model_len or 0):
            raise StartupError(
                f"--kv-cache-tokens {settings.kv_cache_tokens} cannot hold one sequence of "
                f"--max-model-len {settings.max_model_len}"
            )
    elif defaults.kv_cache_tokens:
        pages = min(pages, pages_for(max(defaults.kv_cache_tokens, settings.max_model_len or 0)))
    beside_decodes = None if settings.max_num_batched_tokens else _PROMPT_TOKENS_BESIDE_DECODES
    longest = min(longest, pages * PAGE_TOKENS)
    return Limits(
        slots,
        pages,
        longest,
        step_tokens,
        prompt_tokens_beside_decodes=beside_decodes,
        speculation=settings.speculative_config,
        batch_invariant=settings.batch_invariant,
    )


def size_pools(
    settings: EngineSettings, wanted: Limits, free_bytes: int, slot_bytes: int, page_bytes: int
) -> Limits:
    """Lowers what was left to the engine until both pools fit. What the user set is kept, or refused."""
    slot_bytes, page_bytes = max(slot_bytes, 1), max(page_bytes, 1)
    room = free_bytes - slot_bytes - page_bytes  # Slot 0 and page 0.
    fewest_slots, fewest_pages = _fewest(settings, wanted)
    shortfall = fewest_slots * slot_bytes + fewest_pages * page_bytes - room
    if shortfall > 0:
        raise TooLittleMemory(
            f"too little memory: state for {fewest_slots} sequences and KV for {fewest_pages * PAGE_TOKENS} "
            f"tokens need {(free_bytes + shortfall) / _GIB:.2f} GiB, and {max(free_bytes, 0) / _GIB:.2f} GiB "
            f"are left after weights and working memory; {_advice(settings)}"
        )
    slots = settings.max_num_seqs
    if slots is None:
        # Slots are of no use without pages, so unless the pages are settled they get at most half.
        for_pages = max(fewest_pages * page_bytes, min(room // 2, wanted.pages * page_bytes))
        slots = max(1, min(wanted.slots, (room - for_pages) // slot_bytes))
    pages = min(wanted.pages, (room - slots * slot_bytes) // page_bytes)
    return replace(
        wanted, slots=slots, pages=pages, max_model_len=min(wanted.max_model_len, pages * PAGE_TOKENS)
    )


def add_prefix_cache(
    settings: EngineSettings, limits: Limits, defaults: Defaults, free_bytes: int, sizes: CacheSizes
) -> Limits:
    """Adds slots for snapshots, and then pages, out of the memory that running sequences do not need."""
    needed_pages = limits.pages
    may_resize_pages = not settings.kv_cache_tokens and not defaults.kv_cache_tokens
    if may_resize_pages and not settings.max_model_len:
        # Not all sequences will be as long as the model allows.
        usual = max(limits.slots * pages_for(_USUAL_CONTEXT), pages_for(limits.max_model_len))
        needed_pages = min(needed_pages, usual)
    slot_bytes, page_bytes = sizes.slot_bytes, max(sizes.page_bytes, 1)
    room = max(0, free_bytes - (limits.slots + 1) * slot_bytes - (needed_pages + 1) * page_bytes)
    longest = pages_for(limits.max_model_len)
    spare_bytes = slot_bytes + 4 * longest  # With its row of the page table.
    wanted = min(defaults.sequences, _SPARE_SLOTS_A_SEQUENCE * limits.slots)
    spare = min(wanted, room // spare_bytes) if slot_bytes else 0
    pages = needed_pages
    if may_resize_pages:
        pages += min((room - spare * spare_bytes) // page_bytes, (limits.slots + wanted) * longest - pages)
    return replace(
        limits, slots=limits.slots + spare, most_running=limits.slots, pages=pages, prefix_cache=sizes
    )


def _advice(settings: EngineSettings) -> str:
    names = ("max_num_seqs", "kv_cache_tokens", "max_model_len")
    flags = [f"--{name.replace('_', '-')}" for name in names if getattr(settings, name)]
    return (
        f"lower {' or '.join(flags or ['--max-num-batched-tokens'])}, "
        "or raise --gpu-memory-utilization or --tensor-parallel-size"
    )
