"""What fills a wide row with drafts, before the model runs it."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from moray_kernels import Batch, Cache
from moray_worker.execution.drafting.rows import WideRows
from moray_worker.execution.model_pass import ModelPass
from moray_worker.layers.draft_head import DraftHead


class Drafter(Protocol):
    def propose(self, rows: WideRows, cursors: ModelPass) -> Tensor:
        """int32 `[rows, width - 1]`: any tokens, made in any way, but the same on every rank.

        The step has not begun, so a slot's length is its row's position. It must not wait for the device.
        """


class GuessDrafter:
    """Takes what the host put in the plan."""

    def propose(self, rows: WideRows, cursors: ModelPass) -> Tensor:
        return rows.guessed_drafts(cursors.lengths)


class HeadDrafter:
    """Runs a head once for each draft.

    It draws with the noise that the model's own draw will have, so a head that agrees with the model is right
    at any temperature.
    """

    def __init__(
        self, head: DraftHead, caches: Sequence[Cache], draw: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> None:
        """`draw` takes this rank's logits, the slots and the positions."""
        self._head = head
        self._caches = caches
        self._draw = draw

    def propose(self, rows: WideRows, cursors: ModelPass) -> Tensor:
        slots, given = rows.slots, rows.tokens[:, 0]
        positions = cursors.lengths[slots]
        tokens = [torch.where(given < 0, cursors.last_tokens[slots], given).clamp_min(0)]
        features = self._head.features_before(self._caches, slots, positions)
        for _ in range(rows.width - 1):
            batch = Batch(slots, positions, cursors.page_table)
            logits, features = self._head.draft(tokens[-1], features, self._caches, batch)
            positions = positions + 1
            tokens.append(self._draw(logits, slots, positions).clamp_min(0))
        return torch.stack(tokens[1:], dim=1)
