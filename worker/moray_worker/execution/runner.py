"""Executes plans on one rank. A step is two launches, `forward` and `sample`, and neither waits."""

import torch
from torch import Tensor

from moray_worker.execution.cache_moves import CacheMoves
from moray_worker.execution.drafting.drafters import Drafter, GuessDrafter, HeadDrafter
from moray_worker.execution.drafting.drafts import Drafts
from moray_worker.execution.drafting.rows import WideRows
from moray_worker.execution.model_pass import ModelPass
from moray_worker.execution.prompt_scores import PromptScores
from moray_worker.execution.sampler import Sampler, log_softmax, logprobs_of
from moray_worker.execution.split_logits import SplitLogits
from moray_worker.execution.staging import Staging
from moray_worker.layers.model import Caches, Model
from moray_worker.scheduling.plan import Plan, max_plan_words
from moray_worker.scheduling.pools import Limits


class Runner:
    """One copy of each device buffer serves two steps in flight, since the device runs them in order."""

    def __init__(self, model: Model, limits: Limits, caches: Caches) -> None:
        self.model = model
        self.operations = operations = model.operations
        self.group = group = model.group
        self.limits = limits
        self.caches = caches
        device, rows = operations.device, limits.step_draws
        self._words = torch.zeros(max_plan_words(limits), dtype=torch.int32, device=device)
        self.model_pass = ModelPass(model, limits, caches, self._words)
        vocabulary = model.vocabulary
        self._own_logits = torch.empty((rows, vocabulary.own_padded_size), dtype=torch.float32, device=device)
        self._sampler = Sampler(operations, limits.slots + 1)
        self._split: SplitLogits | None = None
        if group.size > 1:
            whole = self._own_logits.new_empty((rows, vocabulary.padded_size))
            self._split = SplitLogits(vocabulary, group, self._sampler, whole)
        self._logprobs: Tensor | None = None  # From `forward` to `sample`, for the rows that want them.
        self.drafts = Drafts(self._drafter(), operations, self.model_pass, limits)
        self._wide: WideRows | None = None  # From `forward` to `sample`, in a step with drafts.
        self._moves = CacheMoves(model, limits, caches)
        self._staging, self._other_staging = Staging(limits, operations), Staging(limits, operations)

    def forward(self, plan: Plan) -> Tensor | None:
        """Launches the model. The logits are those of the rows that sample, and last until the next call.

        With several ranks, only the plan's `whole_rows` of them are filled.
        """
        self._staging, self._other_staging = self._other_staging, self._staging
        self._staging.upload(plan, self._words)
        self._apply_changes(plan)
        if plan.capacity.width > 1:
            self._wide = self.wide_rows(plan)
            self.drafts.fill(self._wide)
            if plan.lengths.whole_rows and self.group.rank == 0:
                self._staging.download_drafts(self._wide.tokens)
        hidden = self._hidden_of_samples(plan)
        if not len(hidden):
            return None
        vocabulary = self.model.vocabulary
        head = vocabulary.greedy_head(len(hidden), plan.is_greedy) or vocabulary.own_logits
        logits = head(hidden, self._own_logits[: len(hidden)])
        if self._split:
            logits = self._split.gather(logits, self._words[plan.spans.whole_rows])
        if plan.lengths.logprob_rows and self.group.rank == 0:
            # Now, because logprobs are the model's own, and the logits may be adjusted before the draw.
            rows = logits.index_select(0, self._words[plan.spans.logprob_rows])
            self._logprobs = log_softmax(rows, self.model.vocab_size)
        return logits[:, : self.model.vocab_size]

    def sample(self, plan: Plan, logits: Tensor | None) -> Staging:
        """Launches the draw, and gives its tokens to every rank's next step and to rank 0's host."""
        staging, words, spans = self._staging, self._words, plan.spans
        if logits is not None:
            slots = words[spans.sample_slots]
            lengths, last_tokens = self.model_pass.lengths, self.model_pass.last_tokens
            wide, self._wide = self._wide, None
            positions = self.operations.take(lengths, slots)
            if wide:
                self.drafts.spread(wide, positions)
            if self._split:
                own = self._own_logits[: len(logits)]
                tokens = self._split.draw(
                    own, logits, words[spans.whole_rows], slots, positions, plan.has_top_p
                )
            else:
                tokens = self._sampler.draw(logits, slots, positions)
            if wide:
                self.drafts.keep(wide, tokens)
            if self.group.rank == 0:
                staging.download_tokens(tokens)
                if self._logprobs is not None:
                    drawn = tokens.index_select(0, words[spans.logprob_rows]).clamp_min(0)
                    top, invariant = plan.top_logprobs, self.limits.batch_invariant
                    staging.download_logprobs(*logprobs_of(self._logprobs, drawn, top, invariant))
                    self._logprobs = None
            if not wide:
                self.operations.put(last_tokens, slots, tokens)
        staging.mark_launched()
        return staging

    def wide_rows(self, plan: Plan) -> WideRows:
        return WideRows(plan, self._words)

    def drafted_tokens(self, plan: Plan) -> list[list[int]]:
        """Between the two launches, if any row is adjusted. The model runs while this waits."""
        return self._staging.drafts(plan)

    def run_alone(self, plan: Plan) -> None:
        self.sample(plan, self.forward(plan)).wait()

    def _drafter(self) -> Drafter:
        if head := self.model.drafter:
            return HeadDrafter(self.operations, self.model_pass, head, self.caches.drafter, self._draw_drafts)
        return GuessDrafter(self.operations, self.model_pass)

    def _draw_drafts(self, own_logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        if self._split:
            return self._split.draw_together(own_logits, slots, positions)
        return self._sampler.draw(own_logits[:, : self.model.vocab_size], slots, positions)

    def _apply_changes(self, plan: Plan) -> None:
        words, spans, model_pass, put = self._words, plan.spans, self.model_pass, self.operations.put
        if plan.lengths.moves:
            self._moves.make(plan)
        if plan.lengths.pages:
            put(model_pass.page_table, words[spans.page_slots], words[spans.pages], words[spans.page_columns])
        if plan.lengths.admitted_slots:
            slots = words[spans.admitted_slots]
            put(model_pass.lengths, slots, words[spans.admitted_lengths])
            self._sampler.admit(slots, words[spans.admitted_sampling])

    def _hidden_of_samples(self, plan: Plan) -> Tensor:
        """A row for each slot that samples."""
        slots, computed = self._words[plan.spans.sample_slots], plan.sampling_rows
        if not plan.capacity.tokens:
            return self._moves.outputs_of(slots)
        if plan.lengths.scored_indices:
            hidden = self.model_pass.launch(plan)
            scored = self._words[plan.spans.scored_indices], self._words[plan.spans.scored_targets]
            self._staging.prompt_scores = PromptScores(self.model, hidden, *scored, plan.top_logprobs)
            hidden = self.model_pass.select(plan, hidden)
        else:
            hidden = self.model_pass.sampling_tokens(plan)
        if plan.sampling_decodes < computed:
            self._moves.keep_outputs(slots[plan.sampling_decodes : computed], hidden[plan.sampling_decodes :])
        if computed < len(slots):
            hidden = torch.cat((hidden, self._moves.outputs_of(slots[computed:])))
        return hidden
