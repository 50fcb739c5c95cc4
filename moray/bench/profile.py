"""Prints where a decode step's time goes."""

from collections.abc import Sequence

from moray_protos.replica_pb2 import StepPart


def as_figures(parts: Sequence[StepPart]) -> dict[str, dict[str, float]]:
    return {
        part.name: {"ms": round(1000 * part.seconds, 3), "floor_ms": round(1000 * part.floor_seconds, 3)}
        for part in parts
    }


def print_parts(parts: Sequence[StepPart]) -> None:
    total = sum(part.seconds for part in parts)
    print(f"{'':>10} {'part':>11} {'ms':>9} {'floor ms':>10} {'share':>10}")
    for part in parts:
        times = f"{1000 * part.seconds:9.3f} {1000 * part.floor_seconds:10.3f}"
        print(f"{'':>10} {part.name:>11} {times} {part.seconds / total:10.1%}", flush=True)
