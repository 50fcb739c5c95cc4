"""Divides free memory between the slot pool and the page pool."""

from dataclasses import dataclass, replace

from moray_worker.contract.errors import StartupError, TooLittleMemory
from moray_worker.contract.settings import EngineSettings
from moray_worker.scheduling.pools import PAGE_TOKENS, CacheSizes, Limits, pages_for

_GIB = 2**30
_SPARE_SLOTS_A_SEQUENCE = 4
_USUAL_CONTEXT = 32768
_PROMPT_TOKENS_BESIDE_DECODES = 4096


@dataclass(frozen=True)
class Defaults:
    sequences: int
    step_tokens: int
    kv_cache_tokens: int | None  # None takes all the memory that is left.


GPU_DEFAULTS = Defaults(sequences=512, step_tokens=8192, kv_cache_tokens=None)
CPU_DEFAULTS = Defaults(sequences=32, step_tokens=512, kv_cache_tokens=16384)


def wanted_limits(settings: EngineSettings, defaults: Defaults, model_positions: int) -> Limits:
    """The limits if memory were no object."""
    if settings.max_model_len and settings.max_model_len > model_positions:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the model's {model_positions} positions"
        )
    longest = settings.max_model_len or model_positions
    step_tokens = settings.max_num_batched_tokens or defaults.step_tokens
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
    return Limits(slots, pages, longest, step_tokens, prompt_tokens_beside_decodes=beside_decodes)


def size_pools(
    settings: EngineSettings, wanted: Limits, free_bytes: int, slot_bytes: int, page_bytes: int
) -> Limits:
    """Lowers what was left to the engine until both pools fit. What the user set is kept, or refused."""
    slot_bytes, page_bytes = max(slot_bytes, 1), max(page_bytes, 1)
    room = free_bytes - slot_bytes - page_bytes  # Slot 0 and page 0.
    fewest_slots = settings.max_num_seqs or 1
    fewest_pages = wanted.pages if settings.kv_cache_tokens else pages_for(settings.max_model_len or 1)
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
