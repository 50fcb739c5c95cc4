"""What a rank's memory will hold, from the config alone. `moray plan` shows it, and a start relies on it."""

from dataclasses import dataclass

import torch

from moray_kernels import KernelOptions
from moray_worker.contract.settings import EngineSettings
from moray_worker.describe.metadata import Checkpoint
from moray_worker.layers.shards import MixerShard, MlpShard, ModelShard, MoeShard
from moray_worker.scheduling.pools import PAGE_TOKENS, Limits, pages_for
from moray_worker.startup.loading import plan_ranks
from moray_worker.startup.memory import usable_bytes
from moray_worker.startup.sizing import CPU_DEFAULTS, GPU_DEFAULTS, size_pools, wanted_limits

GIB = 2**30

# Attention's and cuBLAS's own workspaces, and the graphs' pool.
_GPU_WORKSPACE_BYTES = 384 << 20
# The logits, and the two copies that logprobs take. One of several ranks also keeps its own share apart.
_LOGIT_COPIES = 3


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
            f"{self.usable_bytes / GIB:.2f} GiB usable, {self.weight_bytes / GIB:.2f} GiB of weights, "
            f"about {self.working_bytes / GIB:.2f} GiB of working memory, "
            f"{self.slot_bytes / 2**20:.1f} MiB of state a sequence and "
            f"{self.page_bytes / PAGE_TOKENS / 2**10:.1f} KiB of KV a token"
        )


def plan_memory(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    options: KernelOptions,
    size: int,
    card_bytes: int | None,
) -> MemoryPlan:
    """For `size` ranks, each on a GPU with `card_bytes` of memory, or, given None, on this host's CPU."""
    on_gpu = card_bytes is not None
    shards = plan_ranks(checkpoint, size)
    wanted = wanted_limits(settings, GPU_DEFAULTS if on_gpu else CPU_DEFAULTS, checkpoint.max_positions)
    working = _working_bytes(shards[0], size, wanted, options.dtype) + _GPU_WORKSPACE_BYTES if on_gpu else 0
    return MemoryPlan(
        settings=settings,
        size=size,
        wanted=wanted,
        usable_bytes=usable_bytes(settings, card_bytes, size),
        weight_bytes=max(shard.weight_bytes(options.dtype, on_gpu=on_gpu) for shard in shards),
        working_bytes=working,
        slot_bytes=max(shard.slot_bytes(options) for shard in shards),
        page_bytes=max(shard.page_bytes(options) for shard in shards),
    )


def _working_bytes(shard: ModelShard, size: int, limits: Limits, dtype: torch.dtype) -> int:
    """The widest block's activations in the largest step, the logits, and the page table."""
    widest = 4 * shard.spec.hidden_size + max(_activations(block.body) for block in shard.blocks)
    logits = (_LOGIT_COPIES * size + (size > 1)) * limits.step_rows * shard.vocabulary.padded_rows
    page_table = limits.slots * pages_for(limits.max_model_len)
    return limits.step_tokens * widest * dtype.itemsize + 4 * (logits + page_table)


def _activations(body: MixerShard | MlpShard | MoeShard) -> int:
    """How many numbers a token has alive inside a block."""
    if isinstance(body, MixerShard):
        inputs = sum(join.result_shape[1] for join in body.inputs)
        return 2 * inputs + sum(product.result_shape[2] for product in body.outputs)
    if isinstance(body, MlpShard):
        return body.up.result_shape[1] + body.down.result_shape[2]
    _, hidden, width = body.experts.down.result_shape
    shared = _activations(body.shared) if body.shared else 0
    return (body.spec.top_k + body.stacked_shared) * (width + hidden) + shared
