"""Each SSU algorithm's error against float64 after many steps, with heads that forget in about 10,000.

    python -m benchmarks.drift [--layer mamba|delta-net]

It needs a GPU, and prints one JSON line for each kind of layer, state type and algorithm.
"""

import argparse
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from benchmarks.report import report
from moray.bench.kernels.inputs import GPU
from moray.bench.kernels.recurrent_case import MambaCase, RecurrentCase, no_pages, random_case
from moray.bench.kernels.ssu import EVERY_STEP
from moray_kernels import Batch, DeltaNetShape, KernelOptions, MambaShape, create_operations

KINDS: dict[str, MambaShape | DeltaNetShape] = {
    "mamba": MambaShape(heads=8, head_size=64, groups=1, state_size=128),
    "delta-net": DeltaNetShape(heads=8, head_size=128, groups=1, state_size=128),
}
_STOCHASTIC = {"stochastic_rounding": True, "philox_rounds": 5}
STATES: dict[str, dict[str, Any]] = {
    "float32": {},
    "float16 stochastic": {"state_dtype": torch.float16, **_STOCHASTIC},
    "float16 nearest": {"state_dtype": torch.float16},
    "bfloat16 stochastic": {"state_dtype": torch.bfloat16, **_STOCHASTIC},
    "bfloat16 nearest": {"state_dtype": torch.bfloat16},
}


def _slow_case(shape: MambaShape | DeltaNetShape, steps: int, device: torch.device) -> RecurrentCase:
    """Inputs with a mean, so that the state grows, and small additions to it are at risk."""
    case = random_case(shape, 1, steps, torch.float32, device)
    ones, dt = torch.ones(shape.heads, device=device), case.dt / 2
    dt[:, shape.heads :] -= 7  # DeltaNet's b: strong writes would erase the old errors
    layer: Any = replace(case.layer, decay_rate=-0.1 * ones, dt_bias=-7 * ones)
    return replace(case, layer=layer, xbc=case.xbc + 1, dt=dt)


def _exact_state(case: RecurrentCase) -> Tensor:
    layer, heads = case.layer, case.layer.shape.heads
    x, b, _ = (each.double() for each in case.x_b_c)
    steps = softplus(case.dt[:, :heads].double() + layer.dt_bias)
    if isinstance(case, MambaCase):
        weights = steps * (layer.decay_rate * (steps.sum(0) - steps.cumsum(0))).exp()
        return torch.einsum("th,thp,tn->hpn", weights, x, b[:, 0])
    keys = b[:, 0] * (b[:, 0].square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    decays, strengths = (layer.decay_rate * steps).exp(), case.dt[:, heads:].double().sigmoid()
    state = torch.zeros_like(case.state[0], dtype=torch.float64)
    for value, key, decay, strength in zip(
        x, keys, decays[..., None, None], strengths[..., None], strict=True
    ):
        state *= decay
        state += (strength * (value - state @ key))[..., None] * key
    return state


def drift(kind: str, steps: int = 8192, device: torch.device = GPU) -> None:
    """`steps` is a whole number of write cycles, so that one more row makes `deferred` write them all."""
    shape = KINDS[kind]
    torch.manual_seed(0)
    case, pages = _slow_case(shape, steps, device), no_pages(device)
    exact = _exact_state(case)
    batches = [Batch(case.slots, each, pages) for each in torch.arange(steps, device=device).int()[:, None]]
    tokens = list(zip(case.xbc[:, None], case.dt[:, None], batches, strict=True))
    for state, options in STATES.items():
        for algorithm in (*EVERY_STEP[type(shape)], "deferred"):
            drafts = int(algorithm == "deferred")  # Without any, the reference would not defer.
            chosen = KernelOptions(ssu_algorithm=algorithm, drafts=drafts, **options)
            operations = create_operations(chosen, device)
            cache = shape.cache_layout(operations.options).allocate(2, device)
            for xbc, dt, batch in tokens:
                case.run(operations, xbc, dt, cache, batch)
            if operations.options.defers:
                case.run(operations, xbc, dt, cache, replace(batch, positions=batch.positions + 1))
            error = (cache["state"][1] - exact) / exact.square().mean().sqrt()
            rms, bias = (f"{each.item():.1e}" for each in (error.square().mean().sqrt(), error.mean()))
            report(op="drift", layer=kind, state=state, algorithm=algorithm, error=rms, bias=bias)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layer", choices=KINDS, help="Default: both.")
    only = parser.parse_args().layer
    for name in [only] if only else KINDS:
        drift(name)
