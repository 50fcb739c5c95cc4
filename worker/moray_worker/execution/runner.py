"""Executes plans on one rank. A step is two launches, `forward` and `sample`, and neither waits."""

import torch
from torch import Tensor

from moray_kernels import Batch, Operations, PrefillRow
from moray_worker.execution.cache_moves import Snapshots
from moray_worker.execution.prompt_scores import PromptScores
from moray_worker.execution.sampler import Sampler, logprobs_of
from moray_worker.execution.split_logits import SplitLogits
from moray_worker.execution.staging import Staging
from moray_worker.execution.synthetic import fill_with_noise
from moray_worker.layers.collectives import Group
from moray_worker.layers.model import Caches, Model
from moray_worker.scheduling.plan import PREFILL_WORDS, Plan, max_plan_words
from moray_worker.scheduling.pools import Limits, pages_for


class Runner:
    """One copy of each device buffer serves two steps in flight, since the device runs them in order."""

    def __init__(
        self, model: Model, operations: Operations, group: Group, limits: Limits, caches: Caches
    ) -> None:
        self.model = model
        self.operations = operations
        self.group = group
        self.limits = limits
        self.caches = caches
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}  # By rows, with its logits.
        device, slots = operations.device, limits.slots + 1

        def integers(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._words = integers(max_plan_words(limits))
        self._page_table = integers(slots, pages_for(limits.max_model_len))
        self._last_tokens = integers(slots)
        rows = max((limits.step_rows, *limits.graph_rows))
        vocabulary = model.vocabulary
        self._own_logits = torch.empty((rows, vocabulary.own_padded_size), dtype=torch.float32, device=device)
        self._sampler = Sampler(operations, slots)
        self._split: SplitLogits | None = None
        if group.size > 1:
            whole = self._own_logits.new_empty((rows, vocabulary.padded_size))
            self._split = SplitLogits(vocabulary, group, self._sampler, whole)
        self._logprobs: Tensor | None = None  # From `forward` to `sample`, for the rows that want them.
        self._snapshots = Snapshots(model, limits, caches)
        self._staging, self._other_staging = Staging(limits, device), Staging(limits, device)

    def forward(self, plan: Plan) -> Tensor | None:
        """Launches the model. The logits are those of the rows that sample, and last until the next call.

        With several ranks, only the plan's `whole_rows` of them are filled.
        """
        self._staging, self._other_staging = self._other_staging, self._staging
        self._staging.upload(plan, self._words)
        self._apply_changes(plan)
        logits = self._run_model(plan)
        if logits is None:
            return None
        if plan.lengths.recalled_rows:
            self._snapshots.recall_logits(plan, self._words, logits)
        if self._split:
            logits = self._split.gather(logits, self._words[plan.spans.whole_rows])
        logits = logits[:, : self.model.vocab_size]
        if plan.lengths.logprob_rows and self.group.rank == 0:
            # Now, because logprobs are the model's own, and the logits may be adjusted before the draw.
            self._logprobs = logits.index_select(0, self._words[plan.spans.logprob_rows]).log_softmax(-1)
        return logits

    def _run_model(self, plan: Plan) -> Tensor | None:
        sampling_rows = plan.lengths.sample_slots
        if plan.graphed:
            if captured := self.graphs.get(plan.lengths.token_ids):
                graph, logits = captured
                graph.replay()
            else:
                logits = self.decode(plan)
            return logits[:sampling_rows] if sampling_rows else None
        sampling = self._words[plan.spans.sample_indices]
        if plan.lengths.scored_indices:
            hidden = self._hidden(plan)
            scored = self._words[plan.spans.scored_indices], self._words[plan.spans.scored_targets]
            self._staging.prompt_scores = PromptScores(self.model, hidden, *scored, plan.top_logprobs)
            hidden = hidden.index_select(0, sampling)
        else:
            hidden = self._hidden(plan, sampling)
        if not sampling_rows:
            return None
        self._snapshots.keep_outputs(plan, self._words, hidden)
        return self._head(hidden)

    def sample(self, plan: Plan, logits: Tensor | None) -> Staging:
        """Launches the draw, and gives its tokens to every rank's next step and to rank 0's host."""
        staging, words, spans = self._staging, self._words, plan.spans
        if logits is not None:
            slots, positions = words[spans.sample_slots], words[spans.sample_positions]
            if self._split:
                own = self._own_logits[: len(logits)]
                tokens = self._split.draw(own, logits, words[spans.whole_rows], slots, positions)
            else:
                tokens = self._sampler.draw(logits, slots, positions)
            if self.group.rank == 0:
                staging.download_tokens(tokens)
                if self._logprobs is not None:
                    logprobs, self._logprobs, rows = self._logprobs, None, words[spans.logprob_rows]
                    staging.download_logprobs(*logprobs_of(logprobs, tokens, rows, plan.top_logprobs))
            self._last_tokens[slots] = tokens
        staging.mark_launched()
        return staging

    def run_alone(self, plan: Plan) -> None:
        self.sample(plan, self.forward(plan)).wait()

    def decode(self, plan: Plan) -> Tensor:
        """All that a graph holds. It depends on the uploaded plan's size, and on nothing else of `plan`."""
        return self._head(self._hidden(plan))

    def _apply_changes(self, plan: Plan) -> None:
        words, spans = self._words, plan.spans
        if plan.lengths.moves:
            self._snapshots.move(plan)
        if plan.synthetic:
            fill_with_noise(self.caches)
        if plan.lengths.pages:
            self._page_table[words[spans.page_slots], words[spans.page_columns]] = words[spans.pages]
        if plan.lengths.admitted_slots:
            self._sampler.admit(words[spans.admitted_slots], words[spans.admitted_sampling])

    def _hidden(self, plan: Plan, wanted: Tensor | None = None) -> Tensor:
        words, spans = self._words, plan.spans
        given, slots = words[spans.token_ids], words[spans.slots]
        # A failed draw leaves -1 behind, and its row runs once more before the host knows.
        token_ids = torch.where(given < 0, self._last_tokens.index_select(0, slots), given).clamp_min_(0)
        prefill = [
            PrefillRow(slot, first_token, length, position, bool(has_state))
            for slot, first_token, length, position, has_state in (
                plan.words[spans.prefill_rows].reshape(-1, PREFILL_WORDS).tolist()
            )
        ]
        batch = Batch(
            decode_rows=prefill[0].first_token if prefill else plan.lengths.token_ids,
            slots=slots,
            positions=words[spans.positions],
            page_table=self._page_table,
            prefill_rows=prefill,
            prefill_table=words[spans.prefill_rows].view(-1, PREFILL_WORDS) if prefill else None,
        )
        return self.model.forward(token_ids, batch, self.caches, wanted)

    def _head(self, hidden: Tensor) -> Tensor:
        return self.model.vocabulary.own_logits(hidden, out=self._own_logits[: len(hidden)])
