from collections import defaultdict

import pytest

from moray_kernels.cuda.tuning import LONGEST_TIMED, bucket, coarse_bucket, tuned_sizes
from moray_worker.startup.warm_up import warm_up
from tests.worker.execution.driving import with_limits


def ignore(phase, fraction):
    pass


@pytest.mark.parametrize("most", [1, 3, 50, 700, 1025, 8192])
def test_the_tuned_sizes_meet_every_bucket(most):
    sizes = tuned_sizes(most)
    assert set(map(coarse_bucket, sizes)) == set(map(coarse_bucket, range(1, most + 1)))
    assert set(map(bucket, sizes)) >= set(map(bucket, range(1, min(most, LONGEST_TIMED) + 1)))
    assert max(sizes) == most


@pytest.mark.parametrize(("slots", "budget", "longest"), [(8, 100, 320), (70, 80, 20), (1, 50, 9)])
def test_every_matrix_meets_every_size_that_a_request_could_give_it(
    tiny, monkeypatch, slots, budget, longest
):
    limits = {"slots": slots, "most_running": None, "step_tokens": budget, "max_model_len": longest}
    engine = with_limits(tiny("nemotron-h").engine, **limits)
    operations, met = engine.runner.operations, {}

    def noting(name):
        call, met[name] = getattr(operations, name), defaultdict(set)
        return lambda x, matrix, *more, **named: (
            met[name][id(matrix)].add(bucket(len(x))),
            call(x, matrix, *more, **named),
        )[1]

    for name in ("linear", "experts", "logits"):
        monkeypatch.setattr(operations, name, noting(name))
    monkeypatch.setattr(operations, "tuned_sizes", tuned_sizes)
    warm_up(engine.runner, ignore)
    in_a_step = set(map(bucket, range(1, budget + 1)))
    assert met["experts"] and all(
        each == in_a_step for name in ("linear", "experts") for each in met[name].values()
    )
    (head,) = met["logits"].values()
    assert head == set(map(bucket, range(1, max(slots, 64) + 1)))  # Prompts are scored 64 tokens at a time.


@pytest.mark.parametrize(("slots", "budget", "longest"), [(4, 100, 40), (1, 1, 2), (3, 2, 320), (4, 7, 3)])
def test_warm_up_touches_only_slot_0_and_page_0(hybrid, slots, budget, longest):
    engine = with_limits(hybrid.engine, slots=slots, step_tokens=budget, max_model_len=longest)
    warm_up(engine.runner, ignore)
    caches = engine.runner.caches
    assert all(tensor[0].any() for tensor in caches.page_tensors)
    assert not any(tensor[1:].any() for tensor in (*caches.slot_tensors, *caches.page_tensors))
    assert not engine.runner.model_pass.lengths.any()
