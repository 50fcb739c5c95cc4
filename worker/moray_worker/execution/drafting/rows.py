"""The rows of a step that has drafts, as they lie in its uploaded plan."""

import torch
from torch import Tensor

from moray_worker.scheduling.plan import DRAFT_STOPS, REJECTED, Plan


class WideRows:
    """Those in use. Nothing here waits for the device, and every rank comes to the same result."""

    def __init__(self, plan: Plan, words: Tensor) -> None:
        self.width = width = plan.capacity.width
        rows = plan.sampling_rows // width
        self.slots = words[plan.spans.decode_slots][:rows]
        self.tokens = words[plan.spans.token_ids][: rows * width].view(rows, width)
        """Each row's last token, and then its drafts."""
        own = words[plan.spans.drafting].view(rows, -1)
        self._limits, self._known, self._stops, self._guesses = own.tensor_split(
            (1, 2, 2 + DRAFT_STOPS), dim=1
        )
        self._offsets = torch.arange(width, dtype=torch.int32, device=words.device)

    def guessed_drafts(self, lengths: Tensor) -> Tensor:
        """The host guessed on from the tokens that it knew, so the drafts start past those drawn since."""
        places = lengths[self.slots, None] + self._offsets[1:] - self._known
        return self._guesses.gather(1, places.long())

    def draw_positions(self, lengths: Tensor) -> Tensor:
        """Of the token that is drawn after each of `tokens`, once the step has begun."""
        return (lengths[self.slots, None] + self._offsets).flatten()

    def commit(self, drawn: Tensor, last_tokens: Tensor, lengths: Tensor, forced: bool) -> Tensor:
        """Keeps each row's drafts for as long as they are what was drawn. Returns `drawn`, less the rest.

        Every cache is addressed by position, so moving a slot's length is all that keeps a draft.
        """
        drawn, drafts = drawn.view_as(self.tokens), self.tokens[:, 1:]
        # A draw that failed is left to the next step, and a stop token ends its row, as each would alone.
        fits = (self._offsets[1:] <= self._limits) & (drawn[:, 1:] >= 0)
        fits &= (drafts[..., None] != self._stops[:, None]).all(2)
        fits &= drawn[:, :-1] >= 0 if forced else drawn[:, :-1] == drafts
        kept = fits.cumprod(1).sum(1, keepdim=True)
        last = drawn.gather(1, kept)
        lengths.index_add_(0, self.slots, kept.flatten().int())
        last_tokens[self.slots] = last.flatten()
        rest = torch.where(self._offsets == kept, last, REJECTED)
        return torch.where(self._offsets < kept, self.tokens.roll(-1, 1), rest).flatten()
