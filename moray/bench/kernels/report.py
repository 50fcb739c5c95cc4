"""Prints cells as they are measured, and the targets afterwards."""

import json
import sys
from collections import defaultdict

from moray.bench.kernels.cell import Cell, PeerResult
from moray.bench.kernels.floors import Ceilings
from moray.bench.kernels.targets import Summary, summarize

_CELL = "{:<13}{:<13}{:<33}{:>8}{:>10}{:>8}{:>7}  {}"
_TARGET = "{:<44}{:>9}{:>6}{:>7}  {:<23}{}"


class Report:
    """As JSON, standard output has only cells, and the rest goes to standard error."""

    def __init__(self, card: str, ceilings: Ceilings, as_json: bool) -> None:
        self._card, self._as_json = card, as_json
        self._out, self._prose = sys.stdout, sys.stderr if as_json else sys.stdout
        self._cells: list[Cell] = []
        speeds = f"{ceilings.bytes_a_second / 1e12:.2f} TB/s and {ceilings.flops_a_second / 1e12:.0f} TFLOP/s"
        self._say(f"{card}. Times are microseconds; floors are at the {speeds} measured now.")
        if not as_json:
            titles = (
                "op",
                "model",
                "case",
                "Moray",
                "best peer",
                "floor",
                "ratio",
                "peers | Moray's variants",
            )
            self._say("\n" + _CELL.format(*titles))

    def add(self, cell: Cell) -> None:
        self._cells.append(cell)
        line = json.dumps(cell.as_json() | {"card": self._card}) if self._as_json else _cell_line(cell)
        print(line, file=self._out, flush=True)

    def finish(self) -> None:
        reasons: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for cell in self._cells:
            for name, result in cell.peers.items():
                if isinstance(result, str) and ":" in result:
                    reasons[name, result].append(cell.model)
        if reasons:
            self._say("")
        for (name, reason), models in reasons.items():
            self._say(f"{name} on {', '.join(dict.fromkeys(models))} {reason}")
        if summaries := summarize(self._cells):
            self._say("\n" + _TARGET.format("target", "cells", "mean", "least", "wanted", "").rstrip())
        for summary in summaries:
            self._say(_target_line(summary))

    def _say(self, text: str) -> None:
        print(text, file=self._prose, flush=True)


def _figure(value: float | None, decimals: int = 1) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _briefly(result: PeerResult) -> str:
    return result.partition(":")[0] if isinstance(result, str) else _figure(result)


def _cell_line(cell: Cell) -> str:
    details = " | ".join(
        ", ".join(f"{name} {_briefly(result)}" for name, result in results.items())
        for results in (cell.peers, cell.variants)
        if results
    )
    times = (_figure(time) for time in (cell.moray_us, cell.best_peer_us(), cell.floor_us))
    return _CELL.format(cell.op, cell.model, cell.case, *times, _figure(cell.ratio(), 2), details)


def _target_line(summary: Summary) -> str:
    target, ratios = summary.target, summary.ratios
    mean, least = (_figure(summary.mean, 2), _figure(min(ratios), 2)) if ratios else ("-", "-")
    bounds = (("mean", target.mean), ("least", target.least))
    wanted = ", ".join(f"{name} {bound:.2f}" for name, bound in bounds if bound)
    return _TARGET.format(
        target.name, f"{len(ratios)} of {target.cells}", mean, least, wanted, summary.verdict
    )
