"""Divide heads, widths and matrices among ranks. The parts may be uneven; the first ranks get the larger.

A block's first product is divided by rows and its last by columns, so one all-reduce completes it. Only
rank 0 has the last product's bias. Norms and routers are replicated.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from moray_worker.checkpoint.cuts import Cut, Encoding
from moray_worker.checkpoint.source import Normal, Read
from moray_worker.contract.errors import StartupError
from moray_worker.describe.spec import Linear, ModelSpec

ROW_ALIGNMENT = 8
# What dummy weights and biases look like.
NEAR_ONE, SMALL = Normal(1, 0.1), Normal(0, 0.02)

Runs = range | list[range]


@dataclass(frozen=True)
class Share:
    """One rank's share of a model."""

    model: ModelSpec
    encoding_of: Callable[[Linear, int | None], Encoding]
    """The encoding of a matrix, or of that many experts'."""
    rank: int
    size: int
    block: int = 0
    """The index of the block that is being divided."""
    latent_width: int | None = None
    input_width: int | None = None
    """Of what the first product reads, if that is not `width`."""

    @property
    def width(self) -> int:
        """Of what the first product reads and the last one writes."""
        return self.latent_width or self.model.hidden_size

    def by_rows(self, linear: Linear, total: int, rows: Runs, experts: int | None = None) -> Cut:
        encoding, (read, kept) = self.encoding_of(linear, experts), _covering(rows)
        depth = self.input_width or self.width
        return Cut(linear, encoding, (total, depth), read, range(depth), experts, kept_rows=kept)

    def by_columns(self, linear: Linear, total: int, columns: Runs, experts: int | None = None) -> Cut:
        encoding, (read, kept) = self.encoding_of(linear, experts), _covering(columns)
        linear = linear if self.rank == 0 else replace(linear, bias=None)
        return Cut(linear, encoding, (self.width, total), range(self.width), read, experts, kept_columns=kept)

    def heads(self, heads: int, groups: int, kind: str) -> tuple[range, range]:
        if self.size > heads:
            raise StartupError(
                f"{heads} {kind} heads cannot be divided among {self.size} ranks; "
                "lower --tensor-parallel-size"
            )
        return split_heads(heads, groups, self.rank, self.size)


def _covering(wanted: Runs) -> tuple[range, tuple[range, ...]]:
    """The one range to read, and the runs to keep of it, unless that is all."""
    if isinstance(wanted, range):
        return wanted, ()
    read = range(min(run.start for run in wanted), max(run.stop for run in wanted))
    return read, tuple(wanted) if len(wanted) > 1 else ()


def runs(starts: Iterable[int], length: int) -> list[range]:
    """`length` elements from each start, with neighbours merged."""
    merged: list[range] = []
    for start in starts:
        first = merged.pop().start if merged and merged[-1].stop == start else start
        merged.append(range(first, start + length))
    return merged


def slice_of(name: str, shape: tuple[int, ...], part: range, dummy: Normal) -> Read:
    return Read(name, shape, torch.bfloat16, (part,), dummy)


def split(count: int, rank: int, size: int) -> range:
    each, extra = divmod(count, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def split_width(width: int, unit: int, rank: int, size: int) -> range:
    """Cut only at multiples of `unit`."""
    units = split(-(-width // unit), rank, size)
    return range(min(units.start * unit, width), min(units.stop * unit, width))


def split_heads(heads: int, groups: int, rank: int, size: int) -> tuple[range, range]:
    """A rank's heads and groups: whole groups or, when ranks outnumber them, some heads of one."""
    group_size = heads // groups
    if groups >= size:
        owned = split(groups, rank, size)
        return span(owned, group_size), owned
    teams = (split(size, group, groups) for group in range(groups))
    group, team = next((group, team) for group, team in enumerate(teams) if rank in team)
    within = split(group_size, rank - team.start, len(team))
    return span(within, 1, group * group_size), range(group, group + 1)


def span(items: range, width: int, offset: int = 0) -> range:
    """The elements of `items`, each `width` long, in an array that starts at `offset`."""
    return range(offset + items.start * width, offset + items.stop * width)
