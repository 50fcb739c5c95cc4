"""Tunes the products of small decode steps within the model, where their overlap is worth a few percent."""

from dataclasses import replace
from functools import partial

import torch

from moray_kernels import Batch
from moray_worker.execution.runner import Runner
from moray_worker.scheduling.capacity import Capacity
from moray_worker.scheduling.pools import pages_for
from moray_worker.startup.warm_up import Progress

_MOST_TOKENS = 64
_BLOCKS = 8  # The first few have every kind of neighbour.
_CONTEXT = 1028  # Attention is split as in a chat, and no state is written.


def tune_small_steps(runner: Runner, progress: Progress) -> None:
    """Empty rows would do too little, so these take real slots and pages, which are all free."""
    context = min(_CONTEXT, runner.limits.max_model_len - runner.limits.widest)
    if context < 0:
        return
    pages = runner.model_pass.page_table[1 : 1 + _MOST_TOKENS, : pages_for(context + runner.limits.widest)]
    pages.copy_(torch.arange(pages.numel()).view_as(pages) % runner.limits.pages + 1)
    for capacity in reversed(runner.limits.capacities):  # Sizes share choices, and the fullest should decide.
        if capacity.tokens <= _MOST_TOKENS and not capacity.prefill_rows:
            progress("tuning small steps", 1 - capacity.tokens / _MOST_TOKENS)
            torch.cuda.empty_cache()  # The trials' graphs cannot use what torch has cached.
            with runner.group.alone():
                _tune(runner, capacity, context)
    pages.zero_()


def _tune(runner: Runner, capacity: Capacity, context: int) -> None:
    # In a single token's step, a kernel's first launch would outweigh the differences between its ways.
    blocks = slice(None if capacity.tokens == 1 else _BLOCKS)
    model = replace(runner.model, blocks=runner.model.blocks[blocks], drafter=None)
    caches, operations = replace(runner.caches, blocks=runner.caches.blocks[blocks]), runner.operations
    numbers = partial(torch.arange, dtype=torch.int32, device=operations.device)
    # Alone, a rank embeds any other's tokens as zeros, which would all go to the same experts.
    token_ids = (model.vocabulary.own_tokens.start + numbers(capacity.tokens)) % model.vocab_size
    slots = numbers(1, capacity.decode_rows + 1)
    batch = Batch(slots, torch.empty_like(slots), runner.model_pass.page_table, width=capacity.width)
    lengths = slots.new_empty(len(slots) + 1)

    def step() -> None:
        lengths.fill_(context)
        operations.begin_step(token_ids, batch, runner.model_pass.last_tokens, lengths)
        model.forward(token_ids, batch, caches)

    operations.tune_within(step)
