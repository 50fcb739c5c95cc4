"""Divide heads, widths and matrices among ranks. The parts may be uneven; the first ranks get the larger.

A block's first product is divided by rows and its last by columns, so one all-reduce completes it. Only
rank 0 has the last product's bias. Norms and routers are replicated.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from moray_worker.checkpoint.cuts import Cut, Encoding
from moray_worker.checkpoint.source import Normal, Read
from moray_worker.contract.errors import StartupError
from moray_worker.describe.spec import Linear, ModelSpec

ROW_ALIGNMENT = 8
# What dummy weights and biases look like.
NEAR_ONE, SMALL = Normal(1, 0.1), Normal(0, 0.02)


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

    def by_rows(self, linear: Linear, total: int, rows: range, experts: int | None = None) -> Cut:
        hidden = self.model.hidden_size
        return Cut(linear, self.encoding_of(linear, experts), (total, hidden), rows, range(hidden), experts)

    def by_columns(self, linear: Linear, total: int, columns: range, experts: int | None = None) -> Cut:
        hidden, encoding = self.model.hidden_size, self.encoding_of(linear, experts)
        counted_once = linear if self.rank == 0 else replace(linear, bias=None)
        return Cut(counted_once, encoding, (hidden, total), range(hidden), columns, experts)

    def heads(self, heads: int, groups: int, kind: str) -> tuple[range, range]:
        if self.size > heads:
            raise StartupError(
                f"{heads} {kind} heads cannot be divided among {self.size} ranks; "
                "lower --tensor-parallel-size"
            )
        return split_heads(heads, groups, self.rank, self.size)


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
