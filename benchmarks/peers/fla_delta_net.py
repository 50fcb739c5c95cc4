"""flash-linear-attention's Gated DeltaNet, in Triton, with its own norms and gates."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from moray.bench.kernels.recurrent_case import RecurrentCase, Stepper

LAYOUTS = ("kv", "vk")
"""Of a head's state. Moray's is the second."""


def _tokens(case: RecurrentCase, rows: int) -> dict[str, Tensor]:
    """Views of the case's inputs: `[rows, tokens, heads, ...]`."""
    views = (*case.x_b_c, *case.dt.chunk(2, dim=1))
    names = ("v", "k", "q", "g", "beta")
    return {name: view.unflatten(0, (rows, -1)) for name, view in zip(names, views, strict=True)}


def _arguments(case: RecurrentCase, layout: str, rows: int) -> dict[str, Any]:
    """All contiguous, or it would copy them inside the timed step."""
    state = case.state[case.slots]
    return {
        **{name: view.contiguous() for name, view in _tokens(case, rows).items()},
        "initial_state": (state if layout == "vk" else state.mT).contiguous(),
        "state_v_first": layout == "vk",
        "A_log": (-case.layer.decay_rate).log(),
        "dt_bias": case.layer.dt_bias,
        "scale": case.layer.shape.state_size**-0.5,
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }


def update(case: RecurrentCase, layout: str) -> Stepper:
    # Only this inner function updates a state in place, and keeps its type.
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd

    rows = len(case.slots)
    arguments = _arguments(case, layout, rows)

    def step() -> Tensor:
        out, _ = fused_recurrent_gated_delta_rule_fwd(**arguments, inplace_final_state=True)
        return out.view(rows, -1)

    def load() -> None:
        for name, view in _tokens(case, rows).items():
            arguments[name].copy_(view)

    return Stepper(step, load=load)


def scan(case: RecurrentCase, layout: str) -> Callable[[], Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    tokens, arguments = len(case.xbc), _arguments(case, layout, rows=1)
    bounds = torch.arange(0, tokens + 1, tokens // len(case.slots), dtype=torch.int32, device=case.xbc.device)

    def step() -> Tensor:
        out, _ = chunk_gated_delta_rule(
            **arguments, cu_seqlens=bounds, use_gate_in_kernel=True, output_final_state=True
        )
        return out.view(tokens, -1)

    _tune(step)
    return step


def _tune(step: Callable[[], Tensor]) -> None:
    """Left alone, it would keep the settings that suited the first case's length for all the others."""
    from triton.runtime.autotuner import Autotuner
    from triton.testing import do_bench

    run, tuned = Autotuner.run, set()

    def run_anew(tuner: Any, *arguments: Any, **options: Any) -> Any:
        if tuner not in tuned:
            tuned.add(tuner)
            tuner.cache.clear()
            tuner.cache_results = False
            tuner.do_bench = functools.partial(do_bench, warmup=2, rep=10)
        return run(tuner, *arguments, **options)

    with mock.patch.object(Autotuner, "run", run_anew):
        step()
