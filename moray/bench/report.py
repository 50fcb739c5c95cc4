"""Prints each row's result as soon as it is known."""

import json
import subprocess
from pathlib import Path
from typing import Any

from moray import ModelInfo
from moray.bench.rows import Row

# Key: heading, format.
_COLUMNS = {
    "row": ("row", ""),
    "concurrency": ("requests", ","),
    "input_len": ("in", ","),
    "output_len": ("out", ","),
    "at_context": ("context", ","),
    "tok_s": ("tokens/s", ",.1f"),
    "ttft_ms": ("first ms", ",.1f"),
    "itl_ms": ("between ms", ",.3f"),
    "longest_gap_ms": ("gap ms", ",.1f"),
    "seconds": ("seconds", ",.2f"),
    "reused_percent": ("reused %", ".1f"),
    "uncached_ttft_ms": ("uncached", ",.1f"),
    "uncached_tok_s": ("uncached", ",.1f"),
    "times_sooner": ("x sooner", ".1f"),
    "cost_percent": ("cost %", ".1f"),
}


class Report:
    def __init__(self, info: ModelInfo, commit: str | None, as_json: bool) -> None:
        self._info = info
        self._commit = commit or _checkout_commit()
        self._as_json = as_json
        self._columns: list[str] = []

    def add(self, row: Row, figures: dict[str, Any]) -> None:
        info = self._info
        result = {"model": info.model, "row": row.name, "concurrency": row.concurrency, **figures}
        speculation = info.engine.get("speculation")  # It says if acceptance is forced.
        if self._as_json:
            setup = {"card": info.device, "tensor_parallel_size": info.tensor_parallel_size}
            setup |= {"speculation": speculation} if speculation else {}
            print(json.dumps({**result, **setup, "commit": self._commit}), flush=True)
            return
        columns = {key: column for key, column in _COLUMNS.items() if key in result}
        if not self._columns:
            cards = f"{info.tensor_parallel_size} x {info.device}"
            print(f"{info.model} on {cards}, commit {self._commit or 'unknown'}")
            if speculation:
                print(f"Speculation: {speculation}")
        if self._columns != list(columns):
            self._columns = list(columns)
            _print_cells([heading for heading, _ in columns.values()])
        _print_cells(
            ["-" if result[key] is None else format(result[key], columns[key][1]) for key in columns]
        )


def _print_cells(cells: list[str]) -> None:
    print(" ".join(cell.rjust(10) for cell in cells), flush=True)


def _checkout_commit() -> str | None:
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
