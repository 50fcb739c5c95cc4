"""The speeds that Moray's kernels aim for, as multiples of a peer's in the same run."""

import statistics
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from moray.bench.kernels import MODELS
from moray.bench.kernels.cell import Cell
from moray.bench.kernels.shapes import DELTA_NET_SHAPES, MAMBA_SHAPES


@dataclass(frozen=True)
class Target:
    name: str
    op: str
    cells: int
    """How many it covers in a whole run."""
    mean: float | None = None
    """The least geometric mean of their ratios."""
    least: float | None = None
    """The least ratio of any one."""
    covers: Callable[[dict[str, Any]], bool] = lambda sizes: True
    variant: str | None = None
    peers: str = ""
    """How the names of the peers that count begin."""
    models: Collection[str] = MODELS

    def applies_to(self, cell: Cell) -> bool:
        return cell.op == self.op and cell.model in self.models and self.covers(cell.sizes)


@dataclass(frozen=True)
class Summary:
    target: Target
    ratios: list[float]
    """Of the cells that were run and had a peer."""

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)

    @property
    def verdict(self) -> str:
        """Missing cells leave a target open, unless one that ran has already missed it."""
        target = self.target
        if not self.ratios:
            return "no peer"
        if min(self.ratios) < (target.least or 0):
            return "missed"
        if len(self.ratios) < target.cells:
            return "incomplete"
        return "missed" if self.mean < (target.mean or 0) else "met"


def _full_batch(state: str) -> Callable[[dict[str, Any]], bool]:
    return lambda sizes: sizes == {"state": state, "batch": 512}


_EXPERT_MODELS = ("gpt-oss-20b", "gpt-oss-120b", "nemotron")
TARGETS = (
    Target("experts", "moe", 18, mean=1.25, least=0.95, models=_EXPERT_MODELS),
    Target(
        "portable experts, against Marlin",
        "moe",
        18,
        mean=1.0,
        variant="portable",
        peers="marlin",
        models=_EXPERT_MODELS,
    ),
    Target("dense, up to 16 tokens", "dense", 4, least=2.0, covers=lambda sizes: sizes["tokens"] <= 16),
    Target("dense", "dense", 24, least=0.85),
    Target("SSU written every step, float16, batch 512", "ssu", 2, least=1.5, covers=_full_batch("float16")),
    Target("SSU auto", "ssu", 12, least=0.95, variant="auto", models=MAMBA_SHAPES),
    *(
        Target(
            f"deferred, {state}, batch 512",
            "ssu-deferred",
            2,
            least=least,
            covers=_full_batch(state),
            peers="flashinfer",
        )
        for state, least in (("float16", 2.3), ("float32", 1.5))
    ),
    Target(
        "deferred, batch 512, against checkpointing",
        "ssu-deferred",
        4,
        least=1.0,
        covers=lambda sizes: sizes["batch"] == 512,
        peers="checkpointing",
    ),
    Target(
        "deferred, against checkpointing",
        "ssu-deferred",
        12,
        least=1.0,
        peers="checkpointing",
        models=MAMBA_SHAPES,
    ),
    Target("scan", "scan", 6, mean=2.0, models=MAMBA_SHAPES),
    Target(
        "DeltaNet update, auto, batch 256",
        "ssu",
        4,
        least=1.5,
        covers=lambda sizes: sizes["batch"] == 256,
        variant="auto",
        models=DELTA_NET_SHAPES,
    ),
    Target("DeltaNet scan", "scan", 6, mean=1.5, models=DELTA_NET_SHAPES),
    Target("attention, batch 128", "attention", 4, least=1.0, covers=lambda sizes: sizes["batch"] == 128),
    Target(
        "attention, FP8, batch 128",
        "attention",
        1,
        least=1.4,
        covers=lambda sizes: (sizes["kv"], sizes["batch"]) == ("fp8", 128),
    ),
)


def summarize(cells: Iterable[Cell]) -> list[Summary]:
    """One for each target of which some cell was run."""
    cells, summaries = list(cells), []
    for target in TARGETS:
        if covered := [cell for cell in cells if target.applies_to(cell)]:
            ratios = (cell.ratio(target.variant, target.peers) for cell in covered)
            summaries.append(Summary(target, [ratio for ratio in ratios if ratio is not None]))
    return summaries
