from pathlib import Path

import pytest

from moray_worker.execution.prompt_scores import BLOCK_ROWS
from moray_worker.layers.vocabulary import Vocabulary
from tests.worker.execution.adjusting import check_grammar, check_penalties, check_prompt_logprobs
from tests.worker.execution.driving import with_limits


def test_biases_penalties_and_min_tokens_follow_their_formulas(hybrid):
    check_penalties(hybrid.engine)


def test_a_grammar_binds_its_own_request_and_can_be_resumed(hybrid):
    check_grammar(hybrid.engine, Path(hybrid.settings.model))


@pytest.mark.parametrize(
    ("budget", "lengths"), [(1, (1, 2, 7)), (37, (1, 2, 150, 65)), (1024, (150, 65, 150))]
)
def test_prompt_logprobs_equal_transformers_and_never_need_all_logits(hybrid, monkeypatch, budget, lengths):
    rows, logits = [], Vocabulary.own_logits

    def counted(self, hidden, out=None):
        rows.append(len(hidden))
        return logits(self, hidden, out)

    monkeypatch.setattr(Vocabulary, "own_logits", counted)
    check_prompt_logprobs(with_limits(hybrid.engine, step_tokens=budget), hybrid.oracle, 1e-4, lengths)
    assert max(rows) <= BLOCK_ROWS
