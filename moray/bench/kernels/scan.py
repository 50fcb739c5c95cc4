"""The scan of whole sequences, from an initial float32 state."""

import functools
from collections.abc import Callable, Iterator

import torch

from moray.bench.kernels import floors
from moray.bench.kernels.cell import Cell
from moray.bench.kernels.checks import check
from moray.bench.kernels.recurrent_case import no_pages, random_case
from moray.bench.kernels.rig import Rig
from moray.bench.kernels.shapes import RECURRENT_SHAPES
from moray_kernels import Batch

SIZES = ((1, 512), (8, 1024), (1, 8192))
"""Sequences, and the length of each."""


def cells(rig: Rig, model: str) -> Iterator[Cell]:
    return (_cell(rig, model, sequences, length) for sequences, length in SIZES)


def _cell(rig: Rig, model: str, sequences: int, length: int) -> Cell:
    shape, operations = RECURRENT_SHAPES[model], rig.operations(ssu_algorithm="simple")
    case = random_case(shape, sequences, length, torch.float32, rig.device)
    cache, slots = case.cache_for(operations), case.slots.tolist()
    batch = Batch.from_rows([], [(slot, 1, length) for slot in slots], no_pages(rig.device))
    step = functools.partial(case.run, operations, case.xbc, case.dt, cache, batch)

    # The reference is slow, so it runs only the last sequence.
    expected, state = case.expected(rig.reference, sequences - 1, case.xbc[-length:], case.dt[-length:])
    what = f"the scan of {sequences} x {length}"
    error = max(
        check(what, step()[-length:], expected),
        check(f"the state after {what}", cache["state"][slots[-1]].flatten(1), state.flatten(1)),
    )

    def time_peer(peer_step: Callable[[], torch.Tensor]) -> float:
        check("its output", peer_step()[-length:], expected)
        return rig.time(peer_step)

    return Cell(
        op="scan",
        model=model,
        sizes={"sequences": sequences, "length": length},
        moray_us=rig.time(step),
        floor_us=rig.floor_us(floors.scan(shape, sequences, length)),
        error=error,
        peers=rig.peers.scan(model, case, time_peer),
    )
