"""The plans worth trying for a single token's product: see sources/products/single/block.cuh.

Products alternate between two roles, so that a block can start beside one of the kernel before. One that
widens its input leads, and the next follows.

In each list, the first plan is the best guess.
"""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from moray_kernels.cuda.card import Card
from moray_kernels.cuda.packing import CHUNK_DEPTH, STRIP_ROWS, PackedMatrix

PACKED, LEADING, FOLLOWING = range(3)

_LEADING_WARPS, _FOLLOWING_WARPS = 16, 19  # of the 36 that have registers
_PLAIN_WARPS = 12  # that have room for two stages of bfloat16
_MOST_WARPS, _MOST_GROUPS = 32, 8
_USUAL_RING_BYTES = 64 * 1024  # in a block
_STATIC_BYTES, _CHOOSER_BYTES = 2048, 6144
_PLAIN_GROUP_BYTES = 4096
_COMPANION_BLOCKS = 4


class Plan(NamedTuple):
    """MORAY_SHAPE_PARAMETERS of block.cuh, but for the last."""

    strips: int
    splits: int
    stages: int
    blocks: int
    warps: int
    role: int = PACKED
    groups: int = 1
    """Of chunks, in a stage."""


@dataclass(frozen=True)
class Planner:
    card: Card
    matrix: PackedMatrix
    fixed_parts: int | None
    """With batch invariance, how many chains of products each sum must be made of."""

    def dense(self, normed: bool, companion_rows: int = 0) -> list[Plan]:
        if not (normed or companion_rows or self.matrix.rows > self.matrix.depth):
            return self._following(1, parts_of_depth=True)
        blocks = self.card.multiprocessors - (_COMPANION_BLOCKS if companion_rows else 0)
        plans = self._leading(blocks, self._norm_warps if normed else 1, _LEADING_WARPS)
        # As a follower, it leaves the shared memory to a mixer's kernels.
        plans += [plan._replace(role=FOLLOWING) for plan in plans[:1] if plan.role == LEADING]
        return [plan for plan in plans if not companion_rows or all(self.companion(plan, companion_rows))]

    def companion(self, plan: Plan, rows: int) -> tuple[int, int]:
        """The strips and splits of its blocks. It has no splits if it does not fit."""
        strips, working = ceil(rows / STRIP_ROWS / _COMPANION_BLOCKS), plan.strips * plan.splits
        ring_bytes = working * plan.stages * plan.groups * self._group_bytes
        warps = min(working, ring_bytes // (2 * _PLAIN_GROUP_BYTES))
        return strips, min(warps // strips, 1 if self.fixed_parts else self._chunks)

    def router(self) -> Plan:
        splits = self._splits(self._chunks, _PLAIN_WARPS)[0]
        shape = Plan(1, splits, 0, 1, max(splits, self._norm_warps))
        return self._with_rings(shape, splits, ceil(self._chunks / splits), self._chunks)[0]

    def up(self, choices: int, experts: int) -> list[Plan]:
        blocks, choosing_warps = max(1, self.card.multiprocessors // choices), max(8, ceil(experts / 32))
        plans = (
            plan
            for warps in (_LEADING_WARPS, 24)
            for plan in self._leading(blocks, choosing_warps, warps, _CHOOSER_BYTES)
        )
        return list(dict.fromkeys(plans))

    def down(self, choices: int) -> list[Plan]:
        return self._following(choices, parts_of_depth=False)

    @property
    def _strips(self) -> int:
        return ceil(self.matrix.rows / STRIP_ROWS)

    @property
    def _chunks(self) -> int:
        return ceil(self.matrix.depth / CHUNK_DEPTH)

    @property
    def _group_chunks(self) -> int:
        return 4 if self.matrix.layout.record_bytes < 4096 else 2

    @property
    def _group_bytes(self) -> int:
        return self._group_chunks * self.matrix.layout.record_bytes // 4

    @property
    def _norm_warps(self) -> int:
        """A thread takes eight columns, or else sixteen."""
        return max(min(_LEADING_WARPS, ceil(self.matrix.depth / 256)), ceil(self.matrix.depth / 512))

    def _with_room(self, warps: int) -> int:
        return min(warps, _PLAIN_WARPS) if self._group_bytes == _PLAIN_GROUP_BYTES else warps

    def _leading(self, blocks: int, least_warps: int, warps: int, more_bytes: int = 0) -> list[Plan]:
        each, warps = ceil(self._strips / blocks), self._with_room(warps)
        shapes = [(each, LEADING)] if each <= _MOST_WARPS else []
        if each > warps:  # Several blocks to a multiprocessor.
            shapes.append((ceil(each / ceil(each / warps)), PACKED))
        return [
            plan
            for strips, role in shapes
            for splits in self._splits(self._chunks, warps // strips)
            for plan in self._with_rings(
                Plan(strips, splits, 0, 1, max(strips * splits, least_warps), role),
                strips * splits,
                ceil(self._chunks / splits),
                self._chunks,
                more_bytes,
            )
        ]

    def _following(self, choices: int, *, parts_of_depth: bool) -> list[Plan]:
        """A cluster's blocks divide the depth, or else the choices."""
        parts = choices if not parts_of_depth else 1 if self.fixed_parts else ceil(self._chunks / 8)
        loads: list[tuple[float, list[Plan]]] = []
        for blocks in range(1, min(4, parts) + 1):
            usable = 0.9 if blocks > 2 else 1  # Large clusters leave gaps.
            clusters = int(self.card.multiprocessors * usable) // blocks
            each, own_choices = ceil(self._strips / clusters), ceil(choices / blocks)
            waves = ceil(each / max(1, _FOLLOWING_WARPS // own_choices))
            strips = ceil(each / waves)
            chunks = ceil(self._chunks / blocks) if parts_of_depth else self._chunks
            plans = []
            for splits in self._splits(chunks, self._with_room(_FOLLOWING_WARPS) // (strips * own_choices)):
                working, run = strips * own_choices * splits, ceil(chunks / splits)
                shape = Plan(strips, splits, 0, blocks, working, FOLLOWING)
                plans += self._with_rings(shape, working, run, own_choices * min(run * splits, self._chunks))
            if plans:
                loads.append((waves**2 * strips * own_choices * chunks * (1 + blocks / 20), plans))
        return [plan for _, plans in sorted(loads)[:2] for plan in plans]

    def _splits(self, chunks: int, most: int) -> list[int]:
        """As many as have four chunks each, the fewest that need no more stages, and half as many."""
        if self.fixed_parts:
            return [self.fixed_parts]
        most = max(1, min(most, ceil(chunks / 4)))
        stages = ceil(chunks / self._group_chunks)
        return list(dict.fromkeys((most, ceil(stages / ceil(stages / most)), ceil(most / 2))))

    def _with_rings(
        self, shape: Plan, working: int, run: int, input_chunks: int, more_bytes: int = 0
    ) -> list[Plan]:
        """With each ring that is worth trying, for `working` warps that each take `run` chunks."""
        if working > _MOST_WARPS:  # As fixed parts can be on a small card.
            return []
        sums = shape.blocks * working * STRIP_ROWS * 4
        taken = _STATIC_BYTES + more_bytes + 2 * CHUNK_DEPTH * input_chunks + sums
        in_half, in_whole, usual = (
            room // (working * self._group_bytes)
            for room in (
                self.card.shared_bytes(2) - 256 - taken,
                self.card.shared_bytes() - taken,
                _USUAL_RING_BYTES,
            )
        )
        longest = min(max(in_half, 2), in_whole, ceil(run / self._group_chunks))
        rings = [(min(longest, max(2, usual)), 1), (longest, 1)]
        if self.fixed_parts and longest >= 4:
            # A warp that has no others to fill its waits gains from having fewer, longer stages.
            stages = max(min(3, longest // 2), ceil(longest / _MOST_GROUPS))
            rings = [(stages, longest // stages), rings[0]]
        return [shape._replace(stages=n, groups=groups) for n, groups in dict.fromkeys(rings) if n > 0]
