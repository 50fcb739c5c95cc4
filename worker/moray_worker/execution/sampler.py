"""Turns logits into tokens, with each slot's sampling settings kept on the device."""

import torch
from torch import Tensor

from moray_kernels import Operations, Sampling
from moray_kernels.draws import Gather
from moray_worker.scheduling.plan import SAMPLING_WORDS

_RANKED_ROWS = 64  # At once, since their keys take twice their memory.


class Sampler:
    def __init__(self, operations: Operations, slots: int) -> None:
        self._operations = operations
        # One table in the plan's own layout, so that admitting requests is a single launch.
        self._table = torch.zeros((slots, SAMPLING_WORDS), dtype=torch.int32, device=operations.device)
        floats = self._table.view(torch.float32)
        self._settings = Sampling(
            seed=self._table.view(torch.int64)[:, 0],
            temperature=floats[:, 2],
            top_p=floats[:, 3],
            min_p=floats[:, 4],
            top_k=self._table[:, 5],
        )

    def admit(self, slots: Tensor, words: Tensor) -> None:
        self._operations.put(self._table, slots, words)

    def draw(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        return self._operations.sample(logits, self._settings, slots, positions)

    def draw_shard(
        self, logits: Tensor, first_token: int, slots: Tensor, positions: Tensor, gather: Gather, top_p: bool
    ) -> Tensor:
        return self._operations.draw_shard(
            logits, first_token, self._settings, slots, positions, gather, top_p
        )


def log_softmax(padded: Tensor, vocab_size: int) -> Tensor:
    """Overwrites the padding, and keeps it in the sum: torch adds a row in an order set by its alignment."""
    padded[:, vocab_size:] = -torch.inf
    return padded.log_softmax(-1)[:, :vocab_size]


def logprobs_of(logprobs: Tensor, tokens: Tensor, top: int, invariant: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its token's logprob, its `top` likeliest tokens, and their logprobs."""
    if invariant and top:
        likeliest = torch.cat([_likeliest_then_lowest(rows, top) for rows in logprobs.split(_RANKED_ROWS)])
    else:
        likeliest = logprobs.topk(top).indices
    return logprobs.gather(1, tokens.long()[:, None]), likeliest, logprobs.gather(1, likeliest)


def _likeliest_then_lowest(logprobs: Tensor, top: int) -> Tensor:
    """How topk breaks a tie depends on the number of rows and on `top`, so the token's id joins the key."""
    ids = torch.arange(logprobs.shape[1], device=logprobs.device)
    return torch.add(ids, logprobs.abs().view(torch.int32), alpha=2**32).topk(top, largest=False).indices
