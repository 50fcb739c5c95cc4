"""Host memory for a step in flight: its plan on the way up, and its samples on the way back."""

import time

import torch
from torch import Tensor

from moray_kernels import Operations
from moray_worker.contract.request import Logprobs, Samples
from moray_worker.contract.settings import MAX_TOP_LOGPROBS
from moray_worker.execution.prompt_scores import PromptScores
from moray_worker.scheduling.plan import Plan, max_plan_words
from moray_worker.scheduling.pools import Limits


class Staging:
    """Pinned on a GPU, so that no copy waits for the device. Only `wait`, `drafts` and `samples` do."""

    def __init__(self, limits: Limits, operations: Operations) -> None:
        on_gpu = operations.device.type == "cuda"
        self._transfer = operations.transfer

        def host(length: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(length, dtype=dtype, device="cpu", pin_memory=on_gpu)

        self._words = host(max_plan_words(limits), torch.int32)
        self._words_array = self._words.numpy()
        self._tokens = host(limits.step_draws, torch.int32)
        self._drafts = host(limits.step_draws, torch.int32)
        self._logprobs = host(limits.step_draws, torch.float32)
        self._top_tokens = host(limits.step_draws * MAX_TOP_LOGPROBS, torch.int64)
        self._top_logprobs = host(limits.step_draws * MAX_TOP_LOGPROBS, torch.float32)
        self.prompt_scores: PromptScores | None = None
        self._launched_at = 0.0
        self._is_in_flight = False
        self._done = torch.cuda.Event() if on_gpu else None
        self._drafted = torch.cuda.Event() if on_gpu else None

    def upload(self, plan: Plan, destination: Tensor) -> None:
        self.wait()  # Returns at once, unless the caller lets more than two steps be in flight.
        length = plan.spans.moves.start
        self._words_array[:length] = plan.words[:length]
        self._transfer(self._words[:length], destination[:length])

    def download_drafts(self, rows: Tensor) -> None:
        self._download(rows, self._drafts)
        if self._drafted is not None:
            self._drafted.record()

    def drafts(self, plan: Plan) -> list[list[int]]:
        if self._drafted is not None:
            self._drafted.synchronize()
        return self._drafts[: plan.sampling_rows].view(-1, plan.capacity.width)[:, 1:].tolist()

    def download_tokens(self, tokens: Tensor) -> None:
        self._download(tokens, self._tokens)

    def download_logprobs(self, logprobs: Tensor, top_tokens: Tensor, top_logprobs: Tensor) -> None:
        self._download(logprobs, self._logprobs)
        self._download(top_tokens, self._top_tokens)
        self._download(top_logprobs, self._top_logprobs)

    def mark_launched(self) -> None:
        if self._done is not None:
            self._done.record()
            self._is_in_flight = True
        else:
            self._launched_at = time.perf_counter()

    def finished_at(self) -> float:
        """Call it as soon as `samples` has returned. On a CPU a step is done when it has been launched."""
        return self._launched_at if self._done is None else time.perf_counter()

    def wait(self) -> None:
        if self._done is not None and self._is_in_flight:
            self._done.synchronize()
            self._is_in_flight = False

    def samples(self, plan: Plan) -> Samples:
        self.wait()
        samples = Samples(self._tokens[: plan.lengths.sample_slots].tolist())
        if count := plan.lengths.logprob_rows:
            top_tokens, top_logprobs = (
                values[: count * plan.top_logprobs].view(count, plan.top_logprobs).tolist()
                for values in (self._top_tokens, self._top_logprobs)
            )
            logprobs = map(Logprobs, self._logprobs[:count].tolist(), top_tokens, top_logprobs)
            rows = plan.words[plan.spans.logprob_rows].tolist()
            samples.logprobs = dict(zip(rows, logprobs, strict=True))
        if plan.lengths.scored_indices and self.prompt_scores:
            samples.prompt_logprobs = self.prompt_scores.logprobs()
        return samples

    def _download(self, source: Tensor, host: Tensor) -> None:
        self._transfer(source.contiguous(), host[: source.numel()])
