import random

import pytest

from moray_worker.contract.errors import StartupError
from moray_worker.contract.settings import EngineSettings
from moray_worker.startup.sizing import GPU_DEFAULTS, size_pools, wanted_limits

FALCON_SLOT, FALCON_PAGE = 139_400_000, 45_056 * 16


def size(free_bytes, slot_bytes=FALCON_SLOT, page_bytes=FALCON_PAGE, **flags):
    settings = EngineSettings(model="m", **flags)
    wanted = wanted_limits(settings, GPU_DEFAULTS, 262_144)
    return size_pools(settings, wanted, free_bytes, slot_bytes, page_bytes)


def test_default_sequences_are_lowered_to_leave_half_for_pages():
    limits = size(6 * 10**9)
    assert limits.slots == 21
    assert limits.max_model_len == limits.pages * 16 > 60_000


def test_an_h200_holds_the_headline_workload_by_default():
    limits = size(105 * 10**9, slot_bytes=27_000_000, page_bytes=3072 * 16)
    assert limits.slots == 512 and limits.pages * 16 >= 512 * 9216


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"max_num_seqs": 256}, "--max-num-seqs"),
        ({"max_model_len": 200_000}, "--max-model-len"),
        ({"kv_cache_tokens": 10**6}, "--kv-cache-tokens"),
        ({"kv_cache_tokens": 256, "max_model_len": 300}, "cannot hold one sequence"),
        ({"max_model_len": 300_000}, "262144 positions"),
    ],
)
def test_what_does_not_fit_is_refused_in_one_line(flags, named):
    with pytest.raises(StartupError, match=named) as refusal:
        size(6 * 10**9, **flags)
    assert "\n" not in str(refusal.value)


def test_pools_fit_and_keep_what_the_user_set():
    rng, fitted = random.Random(0), 0
    for _ in range(2000):
        free, slot, page = rng.randint(-10, 10**7), rng.choice([0, 900, 400_000]), rng.choice([0, 50, 30_000])
        flags = {
            "max_num_seqs": rng.choice([None, 1, 20]),
            "max_model_len": rng.choice([None, 2, 1000]),
            "kv_cache_tokens": rng.choice([None, 1024, 4096]),
        }
        try:
            limits = size(free, slot, page, **flags)
        except StartupError:
            pages = -(-(flags["kv_cache_tokens"] or flags["max_model_len"] or 1) // 16)
            assert ((flags["max_num_seqs"] or 1) + 1) * max(slot, 1) + (pages + 1) * max(page, 1) > free
            continue
        fitted += 1
        assert (limits.slots + 1) * slot + (limits.pages + 1) * page <= free
        assert limits.slots >= 1 and 2 <= limits.max_model_len <= limits.pages * 16
        got = limits.slots, limits.max_model_len, limits.pages * 16
        assert all(wanted in (None, value) for wanted, value in zip(flags.values(), got, strict=True))
    assert 500 < fitted < 2000
