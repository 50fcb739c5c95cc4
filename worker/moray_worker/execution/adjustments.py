"""Logit biases, penalties, `min_tokens` and grammars: what changes a row's logits before the draw.

The host keeps each request's state, which follows from its prompt and its tokens so far. It works while
the device runs the model, and uploads only the entries and masks of the rows concerned.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray_worker.contract.request import Adjustments
from moray_worker.scheduling.scheduler import Step
from moray_worker.scheduling.sequence import SequenceState

# An entry's columns. All are float32, which holds any token id exactly.
_ROW, _TOKEN, _BIAS, _REPETITION, _PENALTY = _COLUMNS = range(5)
_MASK_ROWS_AT_ONCE = 32  # Bounds the memory that unpacked masks take.


class LogitAdjuster:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        allowed = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._unpacked_bytes = self._upload([np.where(allowed, 0, -np.inf).astype(np.float32)], torch.float32)

    def __call__(self, step: Step, logits: Tensor) -> None:
        entries, masks, masked_rows = [], [], []
        for row, sequence in enumerate(step.sampling):
            if sequence.request.adjustments is None or sequence.ended:
                continue
            if sequence.adjusting is None:
                sequence.adjusting = _State(sequence, sequence.request.adjustments)
            state: _State = sequence.adjusting
            state.catch_up(sequence.tokens)
            if len(own := state.entries()):
                own[:, _ROW] = row
                entries.append(own)
            if state.matcher is not None:
                masks.append(state.mask()[None])
                masked_rows.append(row)
                if state.matcher.is_error():
                    masks[-1][:] = 0
                    cause = state.matcher.get_error().partition("\n")[0]
                    sequence.grammar_error = f"the grammar could not be followed: {cause:.300}"
        if entries:
            self._apply_entries(self._upload(entries, torch.float32), logits)
        if masks:
            rows = self._upload([np.array(masked_rows, dtype=np.int64)], torch.int64)
            self._apply_masks(rows, self._upload(masks, torch.uint8), logits)

    def _apply_entries(self, entries: Tensor, logits: Tensor) -> None:
        rows, tokens = entries[:, :_BIAS].long().unbind(1)
        biased, repetition = logits[rows, tokens] + entries[:, _BIAS], entries[:, _REPETITION]
        repeated = torch.where(biased > 0, biased / repetition, biased * repetition)
        logits[rows, tokens] = repeated - entries[:, _PENALTY]

    def _apply_masks(self, rows: Tensor, masks: Tensor, logits: Tensor) -> None:
        for some_rows, some in zip(
            rows.split(_MASK_ROWS_AT_ONCE), masks.split(_MASK_ROWS_AT_ONCE), strict=True
        ):
            unpacked = self._unpacked_bytes.index_select(0, some.flatten().int()).view(len(some), -1)
            logits.index_add_(0, some_rows, unpacked[:, : logits.shape[1]])

    def _upload(self, parts: Sequence[NDArray[Any]], dtype: torch.dtype) -> Tensor:
        # torch keeps a pinned block from being used again until its copy has run, so nothing waits.
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        host = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._device.type == "cuda")
        np.concatenate(parts, out=host.numpy())
        return host.to(self._device, non_blocking=True)


class _State:
    """One request's entries, one for each token that is treated specially, and its place in its grammar."""

    def __init__(self, sequence: SequenceState, wanted: Adjustments) -> None:
        request = sequence.request
        self.matcher = wanted.matcher
        self._wanted = wanted
        self._stops = sorted(sequence.stops)
        self._penalises = bool(
            wanted.presence_penalty or wanted.frequency_penalty or wanted.repetition_penalty != 1
        )
        self._table = np.empty((64, len(_COLUMNS)), dtype=np.float32)
        self._places: dict[int, int] = {}
        self._counts: Counter[int] = Counter()
        self._known = len(request.prompt) + len(request.generated)
        self._may_stop_at = len(request.prompt) + wanted.min_tokens
        self._stops_are_barred = False
        if wanted.repetition_penalty != 1:
            self._add_entries(list(set(request.prompt)), wanted.repetition_penalty)
        self._add_entries([token for token in wanted.logit_bias if token not in self._places])
        self._table[[self._places[token] for token in wanted.logit_bias], _BIAS] = list(
            wanted.logit_bias.values()
        )
        self._count(request.generated)

    def catch_up(self, tokens: list[int]) -> None:
        new, self._known = tokens[self._known :], len(tokens)
        self._count(new)
        if self.matcher is not None:
            self.matcher.consume_tokens(new)
        elif self._stops_are_barred != (self._known < self._may_stop_at):
            self._stops_are_barred = not self._stops_are_barred
            for token in self._stops:
                bias = -np.inf if self._stops_are_barred else self._wanted.logit_bias.get(token, 0)
                self._entry(token)[_BIAS] = bias

    def entries(self) -> NDArray[np.float32]:
        return self._table[: len(self._places)]

    def mask(self) -> NDArray[np.uint8]:
        """A bit for each token that may come next."""
        mask = np.frombuffer(bytearray(self.matcher.compute_bitmask()), dtype=np.uint8)
        if self._known >= self._may_stop_at:
            return mask
        going_on = mask.copy()
        for token in self._stops:
            going_on[token // 8] &= 0xFF ^ (1 << token % 8)
        return going_on if going_on.any() else mask  # A grammar that is complete ends, however short.

    def _count(self, generated: Sequence[int]) -> None:
        if not self._penalises:
            return
        wanted = self._wanted
        self._counts.update(generated)
        for token in set(generated):
            penalty = wanted.presence_penalty + wanted.frequency_penalty * self._counts[token]
            self._entry(token)[_REPETITION:] = wanted.repetition_penalty, penalty

    def _entry(self, token: int) -> NDArray[np.float32]:
        if token not in self._places:
            self._add_entries([token])
        return self._table[self._places[token]]

    def _add_entries(self, tokens: list[int], repetition: float = 1) -> None:
        start, end = len(self._places), len(self._places) + len(tokens)
        if end > len(self._table):
            self._table = np.resize(self._table, (2 * end, len(_COLUMNS)))
        self._table[start:end] = 0, 0, 0, repetition, 0
        self._table[start:end, _TOKEN] = tokens
        self._places.update(zip(tokens, range(start, end), strict=True))
