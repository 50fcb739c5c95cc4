"""Steps that belong to no request, run at start so that nothing compiles or tunes after it.

All their rows use slot 0 and page 0. They follow from the limits alone, so every rank runs the same ones.
"""

from collections.abc import Callable, Sequence

from moray_worker.contract.request import Sampling
from moray_worker.execution.runner import Runner
from moray_worker.scheduling.plan import Plan, PlanBuilder, Row
from moray_worker.scheduling.pools import Limits

Progress = Callable[[str, float | None], None]

_EVERY_FILTER = Sampling(temperature=1.0, top_k=50, top_p=0.9, min_p=0.01)


def padding_plan(
    decode_rows: int = 0,
    prefill_lengths: Sequence[int] = (),
    *,
    position: int = 0,
    graphed: bool = False,
    logprobs: int | None = None,
    whole_rows: int = 0,
) -> Plan:
    builder = PlanBuilder()
    builder.admit(0, _EVERY_FILTER)
    decode = [Row(0, 0, [0], True, logprobs, row < whole_rows) for row in range(decode_rows)]
    prefill = [Row(0, position, [0] * length, True, logprobs) for length in prefill_lengths]
    builder.map_pages(0, 0, [0])
    return builder.build(0, decode, prefill, (decode_rows,) if graphed else ())


def largest_plans(limits: Limits) -> list[Plan]:
    """The steps that need the most working memory: the most rows, and the longest rows."""
    rows, tokens, longest = limits.step_rows, limits.step_tokens, limits.max_model_len - 1
    return [
        padding_plan(prefill_lengths=[min(tokens // rows, longest)] * rows, logprobs=1),
        _plan_of(tokens, limits),
    ]


def warm_up(runner: Runner, decode_sizes: Sequence[int], progress: Progress) -> None:
    """Runs a prefill of every size that the kernels tune separately, and decode steps of each size given."""
    limits = runner.limits
    counts = {base << shift for base in (1, 3) for shift in range(limits.step_tokens.bit_length())}
    counts |= {*range(16, 512, 16), *range(512, 1024, 32)}
    plans = [
        *largest_plans(limits),
        *(_plan_of(count, limits) for count in sorted(counts, reverse=True) if count < limits.step_tokens),
        *(padding_plan(rows) for rows in decode_sizes),
        padding_plan(1, logprobs=0),
    ]
    if limits.step_rows > 1 and runner.group.size > 1:
        plans.append(padding_plan(limits.step_rows, whole_rows=limits.step_rows - 1))
    if limits.step_rows > 1 and limits.max_model_len > 2:
        plans.append(padding_plan(1, [min(3, limits.step_tokens - 1, limits.max_model_len - 2)], position=1))
    for done, plan in enumerate(plans):
        progress("warming up", done / len(plans))
        runner.run_alone(plan)


def _plan_of(tokens: int, limits: Limits) -> Plan:
    """A prefill of up to `tokens` tokens, in as few rows as the limits allow."""
    whole, rest = divmod(tokens, limits.max_model_len - 1)
    lengths = [limits.max_model_len - 1] * whole + [rest] * bool(rest)
    return padding_plan(prefill_lengths=lengths[: limits.step_rows])
