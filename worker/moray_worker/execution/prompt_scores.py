"""The logprobs of prompt tokens. The head runs on a few positions at a time, however long the prompt."""

import torch
from torch import Tensor

from moray_worker.contract.request import Logprobs
from moray_worker.execution.sampler import log_softmax, logprobs_of
from moray_worker.layers.model import Model

BLOCK_ROWS = 64


class PromptScores:
    """Every rank makes one, since the head is sharded. Only `logprobs` needs the device to be done."""

    def __init__(self, model: Model, hidden: Tensor, indices: Tensor, targets: Tensor, top: int) -> None:
        blocks = []
        for rows, tokens in zip(indices.split(BLOCK_ROWS), targets.split(BLOCK_ROWS), strict=True):
            logprobs = log_softmax(model.vocabulary.logits(hidden.index_select(0, rows)), model.vocab_size)
            blocks.append(logprobs_of(logprobs, tokens, top, model.operations.options.batch_invariant))
        self._columns = [_download(torch.cat(column)) for column in zip(*blocks, strict=True)]

    def logprobs(self) -> list[Logprobs]:
        own, top_tokens, top_logprobs = self._columns
        return list(map(Logprobs, own.flatten().tolist(), top_tokens.tolist(), top_logprobs.tolist()))


def _download(values: Tensor) -> Tensor:
    host = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=values.is_cuda)
    return host.copy_(values, non_blocking=True)
