"""Steps that belong to no request, run at start so that nothing compiles or tunes after it.

All their rows use slot 0 and page 0. They follow from the limits alone, so every rank runs the same ones.
"""

from collections.abc import Callable, Sequence

import torch

from moray_worker.contract.sampling import Sampling
from moray_worker.execution.prompt_scores import BLOCK_ROWS
from moray_worker.execution.runner import Runner
from moray_worker.scheduling.capacity import Capacity
from moray_worker.scheduling.plan import DRAFTING_WORDS, Plan, PlanBuilder, Row
from moray_worker.scheduling.pools import Limits

Progress = Callable[[str, float | None], None]


def padding_plan(
    decode_rows: int = 0,
    prefill_lengths: Sequence[int] = (),
    *,
    position: int = 0,
    logprobs: int | None = None,
    whole_rows: int = 0,
    scored: bool = False,
    capacity: Capacity | None = None,
) -> Plan:
    builder = PlanBuilder()
    builder.admit(0, 0, Sampling())  # Greedy, which is the cheapest: a head draws for its empty rows too.
    builder.map_pages(0, 0, [0])
    if capacity and capacity.width > 1:
        builder.widen(capacity.width, [0] * decode_rows * (DRAFTING_WORDS + 1))  # With one guess.
    decode = [
        Row(0, 0, [0], True, logprobs, row < whole_rows, has_top_p=True, is_greedy=True)
        for row in range(decode_rows)
    ]
    prefill = [Row(0, position, [0] * n, True, logprobs, targets=[0] * scored) for n in prefill_lengths]
    return builder.build(0, decode, prefill, pad=lambda size: capacity or size)


def empty_plan(capacity: Capacity) -> Plan:
    """One token, padded to `capacity`. If that is wide, every row is there, as a drafter's graph needs."""
    if capacity.prefill_rows:
        return padding_plan(prefill_lengths=[1], capacity=capacity)
    return padding_plan(capacity.decode_rows if capacity.width > 1 else 1, capacity=capacity)


def _wide_plan(rows: int, width: int, logprobs: int | None = None) -> Plan:
    return padding_plan(rows, logprobs=logprobs, capacity=Capacity(rows * width, rows, 0, width))


def _most_wide_rows(limits: Limits, width: int) -> int:
    return min(limits.step_rows, limits.step_draws // width) if width <= limits.widest else 0


def largest_wide_plans(limits: Limits, logprobs: int | None = None) -> list[Plan]:
    """The narrowest step with drafts has the most rows, and the widest the most draws."""
    sizes = {(_most_wide_rows(limits, width), width) for width in (2, max(2, limits.widest))}
    return [_wide_plan(rows, width, logprobs) for rows, width in sorted(sizes) if rows]


def largest_plans(limits: Limits) -> list[Plan]:
    """The steps that need the most working memory: the most rows, and the longest rows."""
    rows, tokens, longest = limits.step_rows, limits.step_tokens, limits.max_model_len - 1
    return [
        padding_plan(prefill_lengths=[min(tokens // rows, longest)] * rows, logprobs=1),
        _plan_of(tokens, limits),
        *largest_wide_plans(limits, logprobs=1),
    ]


def warm_up(runner: Runner, progress: Progress) -> None:
    """Takes every block, and the output head, through each size that the kernels tune for."""
    limits, model, operations = runner.limits, runner.model, runner.operations
    plans = [
        *largest_plans(limits),
        *(_plan_of(tokens, limits) for tokens in reversed(operations.tuned_sizes(limits.step_tokens))),
        *(padding_plan(rows) for rows in (limits.step_rows, 1)),
        padding_plan(1, logprobs=0),
        *(_wide_plan(1, width) for width in range(2, limits.widest + 1) if _most_wide_rows(limits, width)),
    ]
    if model.drafter and (most_rows := _most_wide_rows(limits, 2)):
        # Most of a head runs only to draft, with a token for each row.
        plans += [_wide_plan(rows, 2) for rows in operations.tuned_sizes(most_rows)]
    if limits.step_rows > 1 and runner.group.size > 1:
        plans.append(padding_plan(limits.step_rows, whole_rows=limits.step_rows - 1))
    if limits.step_rows > 1 and limits.max_model_len > 2:
        plans.append(padding_plan(1, [min(3, limits.step_tokens - 1, limits.max_model_len - 2)], position=1))
    for done, plan in enumerate(plans):
        progress("warming up", done / len(plans))
        runner.run_alone(plan)
    for rows in operations.tuned_sizes(max(limits.step_draws, BLOCK_ROWS)):
        hidden = torch.zeros(
            (rows, model.hidden_size), dtype=operations.options.dtype, device=operations.device
        )
        model.vocabulary.own_logits(hidden)


def _plan_of(tokens: int, limits: Limits) -> Plan:
    """A prefill of up to `tokens` tokens, in as few rows as the limits allow, then padded to that many.

    It is scored, or the blocks past the last cache would see only one token of each row.
    """
    whole, rest = divmod(tokens, limits.max_model_len - 1)
    lengths = ([limits.max_model_len - 1] * whole + [rest] * bool(rest))[: limits.step_rows]
    return padding_plan(prefill_lengths=lengths, scored=True, capacity=Capacity(tokens, 0, len(lengths)))
