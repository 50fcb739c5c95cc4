"""Where each token of a step belongs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class PrefillRow(NamedTuple):
    slot: int
    first_token: int
    """Index of the row's first token in the step, decode tokens included."""
    length: int
    position: int
    """How many of the sequence's tokens came before this row."""
    has_state: bool
    """Whether the slot holds this sequence's state; if not, its content is never read."""


@dataclass(frozen=True)
class Batch:
    """One step: decode rows (one token, and earlier state) first, then prefill rows. Tensors are int32.

    Slot 0 and page 0 belong to no sequence. Padding is a decode row with slot 0 and position 0.
    """

    decode_rows: int
    slots: Tensor
    """`[tokens]`: the slot of each token's sequence."""
    positions: Tensor
    """`[tokens]`: each token's position in its sequence."""
    page_table: Tensor
    """`[slots, pages a sequence]`."""
    prefill_rows: Sequence[PrefillRow] = ()
    prefill_table: Tensor | None = None
    """`prefill_rows` on the device, `[rows, 5]`."""
    plans: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """For what a backend works out once a step and shares between layers. Moray's own keep nothing here."""

    @classmethod
    def from_rows(
        cls, decode: Sequence[tuple[int, int]], prefill: Sequence[tuple[int, int, int]], page_table: Tensor
    ) -> "Batch":
        """A batch of `(slot, position)` decode rows and `(slot, position, length)` prefill rows.

        For use outside a server: it copies to the device, and takes rows past position 0 to have state.
        """
        slots, positions = [slot for slot, _ in decode], [position for _, position in decode]
        rows = []
        for slot, position, length in prefill:
            rows.append(PrefillRow(slot, len(slots), length, position, position > 0))
            slots += [slot] * length
            positions += range(position, position + length)

        def on_device(values: Sequence[Any]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=page_table.device)

        table = on_device(rows) if rows else None
        return cls(len(decode), on_device(slots), on_device(positions), page_table, rows, table)

    def all_rows(self) -> list[PrefillRow]:
        """Every row in the general form. Waits for the device, so only reference code calls it."""
        slots, positions = (values[: self.decode_rows].tolist() for values in (self.slots, self.positions))
        decode = [PrefillRow(slots[row], row, 1, positions[row], True) for row in range(self.decode_rows)]
        return [*decode, *self.prefill_rows]
