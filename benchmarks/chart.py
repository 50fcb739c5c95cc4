"""Draw docs/throughput.svg from the table of whole models in docs/performance.md.

python -m benchmarks.chart
"""

import sys
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

DOCS = Path(__file__).parents[1] / "docs"

_WIDTH, _LABELS, _FIGURES = 720, 200, 190  # The bars have what the text on each side leaves.
_TOP, _HEADING, _ROW, _BAR = 44, 30, 24, 9
# An image cannot know its page's colours, so these read on both white and near-black.
_MORAY, _PEER, _TEXT = "#12937f", "#8c959f", "#727b85"


class Result(NamedTuple):
    model: str
    row: str
    moray: int
    peer: int

    @property
    def ratio(self) -> float:
        return self.moray / self.peer

    @property
    def label(self) -> str:
        if self.row.isdecimal():
            return "1 request" if self.row == "1" else f"{self.row} requests"
        return {"headline": "512 requests, 8,192 out"}.get(self.row, self.row)


def read_results(page: str) -> list[Result]:
    """The rows that have a figure for both servers, from the first table that has a column for each."""
    lines = [[cell.strip(" *`") for cell in line.strip().split("|")[1:-1]] for line in page.splitlines()]
    wanted = ("Model", "Row", "Moray", "vLLM")
    start = next((at for at, cells in enumerate(lines) if set(wanted) <= set(cells)), None)
    if start is None:
        raise ValueError(f"no table has the columns {', '.join(wanted)}")
    results, model = [], ""
    for cells in takewhile(bool, lines[start + 2 :]):
        name, row, *figures = (cells[lines[start].index(column)] for column in wanted)
        model = name.partition(",")[0] or model
        if all(figures):
            results.append(Result(model, row, *(int(figure.replace(",", "")) for figure in figures)))
    if not results:
        raise ValueError("no row has a figure for both Moray and vLLM")
    return results


def draw(results: list[Result]) -> str:
    """Rows differ a hundredfold, so each is drawn to its own scale, on which vLLM's bars are all equal."""
    unit = (_WIDTH - _LABELS - _FIGURES) / max(1, *(result.ratio for result in results))
    shapes = [
        _text(0, 16, "Tokens a second on one H200", 'font-size="15" font-weight="600"'),
        _text(0, 34, "Random weights at the published shapes. Bars are relative to vLLM's."),
        _bar(_WIDTH - 140, 7, 18, _MORAY) + _text(_WIDTH - 116, 16, "Moray"),
        _bar(_WIDTH - 64, 7, 18, _PEER) + _text(_WIDTH - 40, 16, "vLLM"),
    ]
    y = _TOP
    for model, rows in groupby(results, lambda result: result.model):
        y += _HEADING
        shapes.append(_text(0, y - 8, model, 'font-weight="600"'))
        for result in rows:
            end, baseline = _LABELS + unit * max(1, result.ratio), y + _BAR + 5
            shapes += [
                _text(_LABELS - 10, baseline, result.label, 'text-anchor="end"'),
                _bar(_LABELS, y, unit * result.ratio, _MORAY),
                _bar(_LABELS, y + _BAR + 1, unit, _PEER),
                _text(end + 8, baseline, f"{result.ratio:.2f}×", f'font-weight="700" fill="{_MORAY}"'),
                _text(_WIDTH - 68, baseline, f"{result.moray:,}", f'text-anchor="end" fill="{_MORAY}"'),
                _text(_WIDTH - 4, baseline, f"{result.peer:,}", 'text-anchor="end"'),
            ]
            y += _ROW
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" viewBox="0 0 {_WIDTH} {y}" '
        f'role="img" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{_TEXT}">'
    )
    return "\n".join([opening, "<title>Moray's throughput beside vLLM's</title>", *shapes, "</svg>\n"])


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{_BAR}" rx="1.5" fill="{colour}"/>'


if __name__ == "__main__":
    try:
        chart = draw(read_results((DOCS / "performance.md").read_text("utf-8")))
    except ValueError as error:
        sys.exit(f"error: docs/performance.md: {error}")
    (DOCS / "throughput.svg").write_text(chart, "utf-8")
