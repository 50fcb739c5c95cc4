"""The state update of a decode step. A float16 state is rounded stochastically.

An update that defers its writes is timed as the mean of a whole write cycle, with all rows in step.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from moray.bench.kernels import floors
from moray.bench.kernels.cell import Cell
from moray.bench.kernels.checks import check, spread
from moray.bench.kernels.inputs import normal
from moray.bench.kernels.peers import Times
from moray.bench.kernels.recurrent_case import PHILOX_ROUNDS, Stepper, no_pages, random_case
from moray.bench.kernels.rig import Rig
from moray.bench.kernels.shapes import RECURRENT_SHAPES
from moray_kernels import Batch, DeltaNetShape, MambaShape
from moray_kernels.caches import DEFERRED_STEPS
from moray_kernels.options import SsuAlgorithm

STATES: dict[str, dict[str, Any]] = {
    "float32": {"state_dtype": torch.float32},
    "float16": {"state_dtype": torch.float16, "stochastic_rounding": True, "philox_rounds": PHILOX_ROUNDS},
}
BATCHES = {MambaShape: (1, 64, 512), DeltaNetShape: (1, 32, 256)}
EVERY_STEP: dict[type, tuple[SsuAlgorithm, ...]] = {
    MambaShape: ("simple", "vertical", "horizontal"),
    DeltaNetShape: ("simple",),
}
_LONGEST_CYCLE = 2 * DEFERRED_STEPS  # a peer's may be longer than Moray's
_CHECKED_ROWS = 4


class _Contest:
    """One case, on which each contender is first checked, then timed."""

    def __init__(self, rig: Rig, shape: MambaShape | DeltaNetShape, state: str, rows: int) -> None:
        self._rig, self._options = rig, STATES[state]
        self._case = case = random_case(shape, rows, 1, self._options["state_dtype"], rig.device)
        self._xbc, self._dt = (
            normal(_LONGEST_CYCLE + 2, *each.shape, device=rig.device) for each in (case.xbc, case.dt)
        )
        self._rows = spread(rows, _CHECKED_ROWS, rig.device)
        outputs = [
            case.expected(rig.reference, row, self._xbc[:, row], self._dt[:, row])[0]
            for row in self._rows.tolist()
        ]
        self._expected = torch.stack(outputs, dim=1)
        self.errors: dict[str, float] = {}

    def moray(self, algorithm: str) -> float:
        case, operations = self._case, self._rig.operations(ssu_algorithm=algorithm, **self._options)
        cache, rows = case.cache_for(operations), len(case.slots)
        batch = Batch(case.slots, torch.ones_like(case.slots), no_pages(self._rig.device))
        stepper = Stepper(
            lambda: case.run(operations, case.xbc, case.dt, cache, batch),
            lambda: batch.positions.add_(1),
            DEFERRED_STEPS if operations.options.defers else 1,
        )
        self.errors[algorithm] = self._check(f"`{algorithm}` on {case.state.dtype} at batch {rows}", stepper)
        return self._time(stepper)

    def every_step_peers(self) -> Times:
        return self._rig.peers.update(self._case, self._peer)

    def deferring_peers(self) -> Times:
        return self._rig.peers.deferred_update(self._case, self._peer, lambda each: self._time(each, 1))

    def _peer(self, stepper: Stepper) -> float:
        self._check("its output", stepper)
        return self._time(stepper)

    def _check(self, what: str, stepper: Stepper) -> float:
        """Far enough that the last output depends on a state that was written and read again."""
        outputs = []
        for token in range(stepper.cycle + 2):
            self._case.xbc.copy_(self._xbc[token])
            self._case.dt.copy_(self._dt[token])
            stepper.load()
            outputs.append(stepper.step()[self._rows])
            stepper.advance()
        return check(what, torch.stack(outputs), self._expected[: len(outputs)])

    def _time(self, stepper: Stepper, cycles: int = 5) -> float:
        repeats = 30 if stepper.cycle == 1 else cycles
        return self._rig.time(stepper.step, repeats=repeats, cycle=stepper.cycle, advance=stepper.advance)


def cells(rig: Rig, model: str, ops: Collection[str]) -> Iterator[Cell]:
    """Of `ssu`, `ssu-deferred` or both, which share their inputs and the peers' times."""
    for state in STATES:
        for rows in BATCHES[type(RECURRENT_SHAPES[model])]:
            yield from _case_cells(rig, model, ops, state, rows)


def _case_cells(rig: Rig, model: str, ops: Collection[str], state: str, rows: int) -> Iterator[Cell]:
    shape, dtype = RECURRENT_SHAPES[model], STATES[state]["state_dtype"]
    contest = _Contest(rig, shape, state, rows)
    peers = contest.every_step_peers()
    if "ssu" in ops:
        every_step = EVERY_STEP[type(shape)]
        times: dict[str, float] = {name: contest.moray(name) for name in (*every_step, "auto")}
        yield Cell(
            op="ssu",
            model=model,
            sizes={"state": state, "batch": rows},
            moray_us=min(times[name] for name in every_step),
            floor_us=rig.floor_us(floors.update(shape, dtype, rows)),
            error=max(contest.errors[name] for name in times),
            peers=peers,
            variants=times,
        )
    if "ssu-deferred" in ops:
        yield Cell(
            op="ssu-deferred",
            model=model,
            sizes={"state": state, "batch": rows},
            moray_us=contest.moray("deferred"),
            floor_us=rig.floor_us(floors.update(shape, dtype, rows, DEFERRED_STEPS)),
            error=contest.errors["deferred"],
            peers=peers | contest.deferring_peers(),
        )
