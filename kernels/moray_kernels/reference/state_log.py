"""Where a recurrent state is kept. With drafts, its last tokens wait in a log, to be dropped or not."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moray_kernels.batch import PrefillRow
from moray_kernels.caches import Cache
from moray_kernels.parameters import Recurrence
from moray_kernels.reference.recurrence import store_state


@dataclass(frozen=True)
class StateKeeper:
    layer: Recurrence
    cache: Cache
    rounding_rounds: int
    addend: Callable[[Tensor, Tensor, Tensor], Tensor]
    """What a logged token adds to the decayed state, from its x, B and step. Each has heads first."""

    def before(self, row: PrefillRow, decodes: bool) -> Tensor:
        """The float32 state that the row starts from. Makes room in the log for a decode row."""
        stored = self.cache["state"][row.slot]
        if not row.has_state:
            return torch.zeros_like(stored, dtype=torch.float32)
        state = stored.float()
        if "written_tokens" not in self.cache:
            return state
        xs, bs, steps = (self.cache[f"pending_{name}"][row.slot].float() for name in ("x", "b", "steps"))
        bs, pending = bs.repeat_interleave(len(xs) // len(bs), 0), self._pending(row)
        for x, b, step in zip(*(each[:, :pending].unbind(1) for each in (xs, bs, steps)), strict=True):
            state = (step * self.layer.decay_rate).exp()[:, None, None] * state + self.addend(x, b, step)
        if decodes and pending + row.length > steps.shape[1]:
            self._write(state, row, row.position, self.rounding_rounds)
        return state

    def after(
        self, row: PrefillRow, decodes: bool, state: Tensor, x: Tensor, b: Tensor, steps: Tensor
    ) -> None:
        """The last three are what the log takes, for every token of the step. `b` is by group."""
        if not decodes or "written_tokens" not in self.cache:
            self._write(state, row, row.position + row.length, self.rounding_rounds if decodes else 0)
            return
        first = self._pending(row)
        for name, values in (("x", x), ("b", b), ("steps", steps)):
            own = values[row.first_token : row.first_token + row.length]
            self.cache[f"pending_{name}"][row.slot, :, first : first + row.length] = own.transpose(0, 1)

    def _pending(self, row: PrefillRow) -> int:
        written = int(self.cache["written_tokens"][row.slot, 0, 0])
        return min(max(row.position - written, 0), self.cache["pending_steps"].shape[2])

    def _write(self, state: Tensor, row: PrefillRow, tokens: int, rounds: int) -> None:
        store_state(state, self.layer, self.cache, row, rounds)
        if "written_tokens" in self.cache:
            self.cache["written_tokens"][row.slot] = tokens
