"""Which peers contest each operation."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import fla_delta_net as fla
from benchmarks.peers import flashinfer_attention, flashinfer_ssu, triton_scan
from benchmarks.peers.humming import Humming
from benchmarks.peers.marlin import Marlin
from moray.bench.kernels.cell import PeerResult
from moray.bench.kernels.checks import MismatchError
from moray.bench.kernels.peers import Clock, Peers, StepperClock, Times
from moray.bench.kernels.recurrent_case import MambaCase, RecurrentCase, Stepper
from moray.bench.kernels.shapes import ExpertShape
from moray_kernels import Attention, Cache, WeightFormat

_PACKAGES = ("fla", "flashinfer", "humming", "vllm")
_EXPERTS: dict[str, type[Marlin | Humming]] = {"marlin": Marlin, "humming": Humming}


def attempt(measure: Callable[..., float], *arguments: object) -> PeerResult:
    """A peer's time, or why it has none. Peers raise all kinds of errors, and none may end the run."""
    try:
        return measure(*arguments)
    except MismatchError as mismatch:
        return f"wrong: {mismatch}"
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _PACKAGES:
            return "not installed"
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"refused: {reason}"


@functools.lru_cache(len(_EXPERTS))  # so that only one model's weights stay on the card
def _expert_layer(
    name: str, shape: ExpertShape, weight_format: WeightFormat, device: torch.device
) -> Marlin | Humming:
    return _EXPERTS[name](shape, weight_format, device)


def _attempts(peer: str, variants: Iterable[Any], measure: Callable[[Any], float]) -> Times:
    return {f"{peer}-{variant}".lower(): attempt(measure, variant) for variant in variants}


class InstalledPeers(Peers):
    def experts(self, shape: ExpertShape, weight_format: WeightFormat, chosen: Tensor, time: Clock) -> Times:
        def measure(name: str) -> float:
            return time(_expert_layer(name, shape, weight_format, chosen.device).products(chosen))

        return {name: attempt(measure, name) for name in _EXPERTS}

    def update(self, case: RecurrentCase, time: StepperClock) -> Times:
        if not isinstance(case, MambaCase):
            return _attempts("fla", fla.LAYOUTS, lambda layout: time(fla.update(case, layout)))
        algorithms, update = flashinfer_ssu.ALGORITHMS, flashinfer_ssu.every_step
        return _attempts("flashinfer", algorithms, lambda algorithm: time(update(case, algorithm)))

    def deferred_update(self, case: RecurrentCase, time: StepperClock, time_briefly: StepperClock) -> Times:
        if not isinstance(case, MambaCase):
            return {}

        def at_fastest_launch(window: int) -> float:
            launches = list(flashinfer_ssu.launches(case.layer.shape.head_size))
            trial = flashinfer_ssu.Checkpointing(case, window)

            def one_cycle(stepper: Stepper) -> float:
                result = attempt(time_briefly, stepper)
                return math.inf if isinstance(result, str) else result

            trial.stepper(launches[0]).step()  # so that a failure to compile is met only once
            fastest = min(launches, key=lambda launch: one_cycle(trial.stepper(launch)))
            return time(flashinfer_ssu.Checkpointing(case, window).stepper(fastest))

        return _attempts("checkpointing", flashinfer_ssu.WINDOWS, at_fastest_launch)

    def scan(self, model: str, case: RecurrentCase, time: Clock) -> Times:
        if not isinstance(case, MambaCase):
            return _attempts("fla", fla.LAYOUTS, lambda layout: time(fla.scan(case, layout)))
        return {"vllm-triton": attempt(lambda: time(triton_scan.scan(case, triton_scan.CHUNKS[model])))}

    def attention(self, q: Tensor, layer: Attention, cache: Cache, pages: Tensor, time: Clock) -> Times:
        decode = functools.partial(flashinfer_attention.decode, q, layer, cache, pages)
        return _attempts("flashinfer", flashinfer_attention.LAYOUTS, lambda layout: time(decode(layout)))

    def prefill(self, q: Tensor, layer: Attention, cache: Cache, pages: Tensor, time: Clock) -> Times:
        return {
            "flashattention-3": attempt(lambda: time(flashinfer_attention.prefill(q, layer, cache, pages)))
        }
