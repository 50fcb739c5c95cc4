"""Divide heads and widths among ranks. The parts may be uneven; the first ranks get the larger ones."""

from typing import NamedTuple


class Heads(NamedTuple):
    heads: range
    groups: range
    """The KV heads, or the B and C groups, that these heads read."""


def split(count: int, rank: int, size: int) -> range:
    each, extra = divmod(count, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def split_width(width: int, unit: int, rank: int, size: int) -> range:
    """Cut only at multiples of `unit`."""
    units = split(-(-width // unit), rank, size)
    return range(min(units.start * unit, width), min(units.stop * unit, width))


def split_heads(heads: int, groups: int, rank: int, size: int) -> Heads:
    """A rank has whole groups or, when ranks outnumber groups, some of the heads of one group."""
    group_size = heads // groups
    if groups >= size:
        owned = split(groups, rank, size)
        return Heads(span(owned, group_size), owned)
    teams = (split(size, group, groups) for group in range(groups))
    group, team = next((group, team) for group, team in enumerate(teams) if rank in team)
    within = split(group_size, rank - team.start, len(team))
    return Heads(span(within, 1, group * group_size), range(group, group + 1))


def span(items: range, width: int, offset: int = 0) -> range:
    """The elements of `items`, each `width` long, in an array that starts at `offset`."""
    return range(offset + items.start * width, offset + items.stop * width)
