"""Prints cells as they are measured."""

import json
import sys

from moray.bench.kernels.cell import Cell, PeerResult
from moray_kernels.cuda.profiling import Ceilings

_CELL = "{:<13}{:<13}{:<33}{:>8}{:>10}{:>8}{:>7}  {}"
_TITLES = ("op", "model", "case", "Moray", "best peer", "floor", "ratio", "peers | Moray's variants")


class Report:
    """As JSON, standard output has only cells, and the rest goes to standard error."""

    def __init__(self, card: str, ceilings: Ceilings, as_json: bool) -> None:
        self._card, self._as_json = card, as_json
        self._out, self._prose = sys.stdout, sys.stderr if as_json else sys.stdout
        self.cells: list[Cell] = []
        speeds = f"{ceilings.bytes_a_second / 1e12:.2f} TB/s and {ceilings.flops_a_second / 1e12:.0f} TFLOP/s"
        self.say(f"{card}. Times are microseconds; floors are at the {speeds} measured now.")
        if not as_json:
            self.say("\n" + _CELL.format(*_TITLES))

    def add(self, cell: Cell) -> None:
        self.cells.append(cell)
        line = json.dumps(cell.as_json() | {"card": self._card}) if self._as_json else _cell_line(cell)
        print(line, file=self._out, flush=True)

    def say(self, text: str) -> None:
        print(text, file=self._prose, flush=True)


def figure(value: float | None, decimals: int = 1) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _briefly(result: PeerResult) -> str:
    return result.partition(":")[0] if isinstance(result, str) else figure(result)


def _cell_line(cell: Cell) -> str:
    details = " | ".join(
        ", ".join(f"{name} {_briefly(result)}" for name, result in results.items())
        for results in (cell.peers, cell.variants)
        if results
    )
    times = (figure(time) for time in (cell.moray_us, cell.best_peer_us(), cell.floor_us))
    return _CELL.format(cell.op, cell.model, cell.case, *times, figure(cell.ratio(), 2), details)
