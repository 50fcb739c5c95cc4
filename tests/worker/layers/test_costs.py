import pytest

from moray_kernels import Experts, Matrix, Routing
from moray_worker.layers.collectives import Group
from moray_worker.layers.moe import experts_cost
from tests.support.checkpoints import write_checkpoint
from tests.support.ranks import load_on_cpu


def test_one_token_reads_its_experts_and_many_read_all():
    stack = Matrix(rows=4, depth=8, nbytes=1000)
    layer = Experts(
        router=Matrix(8, 8, 0), routing=Routing(top_k=3, shared=2), up=stack, down=stack, activation=None
    )
    assert experts_cost(layer, 1)[1:] == pytest.approx((2000 * 5 / 10, 2 * 5 * 64))
    assert experts_cost(layer, 500).moved_bytes == pytest.approx(2000)


def test_a_window_bounds_what_attention_reads(tmp_path):
    costs = load_on_cpu(write_checkpoint(tmp_path, "gpt-oss"), Group()).costs(rows=3, context=5000)
    a_token = 2 * 2 * 64 * 4  # keys and values, KV heads, head size, float32
    assert [cost.moved_bytes / (3 * a_token) for cost in costs if cost.part == "attention"] == [32, 5000]


def test_a_step_of_falcon_reads_every_matrix_but_the_embedding(tmp_path):
    model = load_on_cpu(write_checkpoint(tmp_path, "falcon-h1"), Group())
    costs = list(model.costs(rows=1, context=10))
    assert {cost.part for cost in costs} == {"dense", "ssm", "attention", "sampling"}
    embedding = 4 * model.vocab_size * model.hidden_size
    dense = sum(cost.moved_bytes for cost in costs if cost.part == "dense")
    assert dense == pytest.approx(model.weight_bytes - embedding, rel=0.02)


def test_only_a_lone_greedy_row_reads_the_heads_coarse_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("moray_worker.layers.vocabulary._FEWEST_SHORTLISTED_WEIGHTS", 0)
    model = load_on_cpu(write_checkpoint(tmp_path, "gpt-oss"), Group())

    def bytes_a_weight(rows, is_greedy):
        head, _ = model.vocabulary.costs(rows, is_greedy)
        return head.moved_bytes / (model.vocabulary.padded_size * model.hidden_size)

    assert bytes_a_weight(1, True) == 4
    model.vocabulary.shortlist()
    assert (bytes_a_weight(2, True), bytes_a_weight(1, False)) == (4, 4)
    assert 1 < bytes_a_weight(1, True) < 1.25
