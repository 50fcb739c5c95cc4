"""Each SSU algorithm's error against float64 after many steps, with heads that forget in about 10,000.

    python -m benchmarks.drift

It needs a GPU, and prints one JSON line for each state type and algorithm.
"""

from typing import Any

import torch

from benchmarks.report import report
from moray.bench.kernels.inputs import GPU, normal, random_mamba
from moray.bench.kernels.mamba_case import no_pages
from moray_kernels import Batch, KernelOptions, MambaShape, create_operations
from moray_kernels.options import SsuAlgorithm

ALGORITHMS: tuple[SsuAlgorithm, ...] = ("simple", "vertical", "horizontal", "deferred")
STATES: dict[str, dict[str, Any]] = {
    "float32": {},
    "float16 stochastic": {"state_dtype": torch.float16, "stochastic_rounding": True, "philox_rounds": 5},
    "float16 nearest": {"state_dtype": torch.float16},
}


def drift(steps: int = 8192) -> None:
    shape = MambaShape(heads=8, head_size=64, groups=1, state_size=128)
    ones = torch.ones(shape.heads, device=GPU)
    layer = random_mamba(shape, decay_rate=-0.1 * ones, dt_bias=-7 * ones)
    # Inputs with a mean, so that the state grows, and small additions to it are at risk.
    xbc, dt = normal(steps, shape.conv_channels) + 1, normal(steps, shape.heads) / 2
    x, b, _ = xbc.double().split((shape.width, shape.state_size, shape.state_size), dim=1)
    deltas = torch.nn.functional.softplus(dt.double() + layer.dt_bias)
    weights = deltas * (layer.decay_rate * (deltas.sum(0) - deltas.cumsum(0))).exp()
    exact = torch.einsum("th,thp,tn->hpn", weights, x.unflatten(1, (shape.heads, -1)), b)

    pages = no_pages(GPU)
    slots, positions = torch.ones(1, dtype=torch.int32, device=GPU), torch.arange(steps, device=GPU).int()
    for state, options in STATES.items():
        for algorithm in ALGORITHMS:
            operations = create_operations(KernelOptions(ssu_algorithm=algorithm, **options), GPU)
            cache = shape.cache_layout(operations.options).allocate(2, GPU)
            for row, step, position in zip(xbc[:, None], dt[:, None], positions[:, None], strict=True):
                operations.ssm(row, step, layer, cache, Batch(slots, position, pages))
            error = (cache["state"][1] - exact) / exact.square().mean().sqrt()
            rms, bias = error.square().mean().sqrt().item(), error.mean().item()
            report(op="drift", state=state, algorithm=algorithm, error=f"{rms:.1e}", bias=f"{bias:.1e}")


if __name__ == "__main__":
    drift()
