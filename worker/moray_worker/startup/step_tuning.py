"""Tunes the products of small decode steps within the model, where their overlap is worth a few percent."""

from dataclasses import replace
from functools import partial

import torch

from moray_kernels import Batch
from moray_worker.execution.runner import Runner
from moray_worker.scheduling.capacity import Capacity
from moray_worker.startup.warm_up import Progress

_MOST_TOKENS = 64
_BLOCKS = 8  # The first few have every kind of neighbour.
_CONTEXT = 64


def tune_small_steps(runner: Runner, progress: Progress) -> None:
    """For a lone rank. Empty rows would do too little, so these take real slots, which are all free."""
    for capacity in reversed(runner.limits.capacities):  # Sizes share choices, and the fullest should decide.
        is_small = capacity.tokens <= _MOST_TOKENS and not capacity.prefill_rows
        if is_small and capacity.width <= runner.limits.max_model_len:
            progress("tuning small steps", 1 - capacity.tokens / _MOST_TOKENS)
            torch.cuda.empty_cache()  # The trials' graphs cannot use what torch has cached.
            _tune(runner, capacity)


def _tune(runner: Runner, capacity: Capacity) -> None:
    model = replace(runner.model, blocks=runner.model.blocks[:_BLOCKS], drafter=None)
    caches, operations = replace(runner.caches, blocks=runner.caches.blocks[:_BLOCKS]), runner.operations
    numbers = partial(torch.arange, dtype=torch.int32, device=operations.device)
    token_ids, slots = numbers(capacity.tokens) % model.vocab_size, numbers(1, capacity.decode_rows + 1)
    batch = Batch(slots, torch.empty_like(slots), runner.model_pass.page_table, width=capacity.width)
    lengths = slots.new_empty(len(slots) + 1)

    def step() -> None:
        lengths.fill_(min(_CONTEXT, runner.limits.max_model_len - capacity.width))
        operations.begin_step(token_ids, batch, runner.model_pass.last_tokens, lengths)
        model.forward(token_ids, batch, caches)

    operations.tune_within(step)
