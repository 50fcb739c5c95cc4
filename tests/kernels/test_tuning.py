"""The tuner's memory, with a made-up clock in place of a GPU."""

import json
from types import SimpleNamespace

import pytest

from moray_kernels.cuda.contest import Contest
from moray_kernels.cuda.tuning import Tuner, bucket, coarse_bucket
from moray_worker.contract.logs import configure_logging

TIMES = {"slow": 9.0, "fast": 4.5}


class Scripted(Tuner):
    """Each call returns its own time."""

    def __init__(self, fingerprint="a card"):
        super().__init__(SimpleNamespace(fingerprint=fingerprint))
        self.measurements = 0

    def _measure(self, calls):
        self.measurements += 1
        return {name: call() for name, call in calls.items()}

    def ask(self, key="shape", times=TIMES):
        return self.times(key, list(times), lambda: {name: times[name].__float__ for name in times})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MORAY_KERNEL_CACHE", str(tmp_path))
    return tmp_path / "tuning"


def test_what_two_ranks_timed_is_known_at_the_next_start():
    first, second = Scripted(), Scripted()
    first.ask("one"), second.ask("other")
    later = Scripted()
    assert (later.ask("one"), later.ask("other"), later.measurements) == (TIMES, TIMES, 0)


def test_times_of_another_build_or_of_other_candidates_are_not_used():
    Scripted().ask()
    changed, more = {"slow": 1.0, "fast": 2.0}, TIMES | {"new": 1.0}
    assert Scripted("another build").ask(times=changed) == changed
    assert Scripted().ask(times=more) == more
    later = Scripted()
    assert (later.ask(times=more), later.measurements) == (more, 0)


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b'{"shape": {"slow": 9.0, "fa',
        b"\xff\x00\xfe",
        b"[]",
        b"[" * 100_000,
        b'{"shape": 3}',
        *(
            b'{"shape": {"slow": %b, "fast": 4.5}}' % time
            for time in (b"null", b"NaN", b"-9", b"0", b"9" * 400)
        ),
    ],
    ids=lambda damage: repr(damage[:24]),
)
def test_a_damaged_file_is_rebuilt(cache, damage):
    Scripted().ask()
    (file,) = cache.iterdir()
    file.write_bytes(damage)
    assert Scripted().ask() == TIMES
    later = Scripted()
    assert (later.ask(), later.measurements) == (TIMES, 0)


def test_a_new_choice_costs_one_line_and_a_torn_line_loses_no_other(cache):
    Scripted().ask("one")
    (file,) = cache.iterdir()
    file.write_bytes(before := file.read_bytes() + b'\n{"torn": {"sl')
    Scripted().ask("other")
    assert file.read_bytes() == before + b'\n{"other": {"slow": 9.0, "fast": 4.5}}'
    later = Scripted()
    assert (later.ask("one"), later.ask("other"), later.measurements) == (TIMES, TIMES, 0)


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.write_text("a file where the folder belongs")
    tuner = Scripted()
    assert (tuner.ask(), tuner.ask(), tuner.measurements) == (TIMES, TIMES, 1)


class TwoProducts:
    """Alone, `slim` is the slower way of each. In a step, the second gains more by following a slim first."""

    def __init__(self):
        self.tuner = Scripted()
        self.tuner._measure = lambda calls: {name: self.time(call) for name, call in calls.items()}
        self.contest = Contest(SimpleNamespace(device="cpu", run=lambda *_: None), self.tuner)

    def time(self, call):
        self.clock = 0
        self.tuner.measurements += 1
        call()
        return self.clock

    def launch(self, way):
        self.clock += {"full": 10, "slim": 11}[way]

    def step(self):
        ways = [
            self.contest.choose((key,), 8, lambda: ["slim", "full"], lambda: [self.launch]) for key in "ab"
        ]
        self.clock = 20 + ways.count("slim") - 3 * (ways[0] == "slim")
        return ways


def test_a_choice_is_looked_at_again_once_its_neighbours_are_settled(monkeypatch):
    """Way 1 of `a` is best only beside way 1 of `b`, which is decided after it."""
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: False)

    def step():
        a, b = (model.contest.choose_within((key,), range(5)) for key in "ab")
        model.clock = {(0, 1): 9, (1, 1): 5}.get((a, b), 10 + a + b)
        return a, b

    for measurements in (2 * (5 + 3), 0):
        model = TwoProducts()
        assert step() == (0, 0)
        model.contest.tune_within(step)
        assert (step(), model.tuner.measurements) == ((1, 1), measurements)


def test_a_step_overrules_the_ways_that_were_fastest_alone_and_the_next_start_remembers(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: False)
    for measurements in (8, 0):
        model = TwoProducts()
        assert model.step() == ["full", "full"]
        for _ in range(2):
            model.contest.tune_within(model.step)
        assert (model.step(), model.tuner.measurements) == (["slim", "full"], measurements)


def test_a_bucket_holds_its_sizes_with_little_to_spare():
    sizes = {1: 1, 3: 4, 8: 8, 9: 16, 17: 32, 128: 128, 129: 144, 512: 512, 513: 544, 8191: 8192}
    assert {tokens: bucket(tokens) for tokens in sizes} == sizes
    assert all(tokens <= bucket(tokens) < 1.25 * tokens for tokens in range(64, 5000))
    assert sorted({coarse_bucket(tokens) for tokens in range(1, 129)}) == [
        1,
        2,
        4,
        8,
        16,
        24,
        32,
        48,
        64,
        96,
        128,
    ]
    assert all(tokens <= coarse_bucket(tokens) < 1.5 * tokens for tokens in range(16, 5000))


@pytest.mark.parametrize("level, lines", [("debug", 2), ("info", 0)])
def test_a_server_logs_times_whether_new_or_remembered(capsys, level, lines):
    configure_logging(level, readable=False)
    try:
        Scripted().ask(), Scripted().ask()
    finally:
        configure_logging()
    details = [json.loads(line)["detail"] for line in capsys.readouterr().err.splitlines()]
    assert details == ["shape: [('fast', 4.5), ('slow', 9.0)]"] * lines
