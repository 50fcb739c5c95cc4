"""Whatever one rank finds when it tries peer memory, all ranks come to the same choice."""

import threading
from types import SimpleNamespace

import pytest
import torch
from structlog.testing import capture_logs

from moray_kernels import KernelOptions, ReferenceOperations
from moray_worker.startup import all_reduce, peer_memory
from tests.support.ranks import CPU, on_ranks

OPERATIONS = ReferenceOperations(KernelOptions(dtype=torch.bfloat16), CPU)
WIDTH = 16


class StandIn:
    """An exchange over gloo. On rank 1 it has the `fault`, and it is slow from `slow_from` tokens."""

    def __init__(self, group, most_tokens, fault, slow_from):
        self.most_tokens, self.patience_seconds, self.traps = most_tokens, 600, True
        self.calls, self._group = 0, group
        self.fault, self.slow_from = (fault, slow_from) if group.rank == 1 else (None, 10**6)

    def add_rms_norm(self, term, residual, weight, epsilon):
        self.calls += 1
        total = self._group.sum(term.clone(), in_order=True)
        if self.fault == "raises":
            raise RuntimeError("no such link")
        if self.fault == "stale" and self.calls == 3:  # Only when a place is used again.
            total[-1, -1] += 1
        return OPERATIONS.add_rms_norm(total, residual, weight, epsilon)


def choices(monkeypatch, size=2, fault=None, slow_from=10**6):
    own = threading.local()

    def connect(group, operations, most_tokens, width):
        def allocate():
            if fault == "no memory" and group.rank == 1:
                raise MemoryError("none left")

        peer_memory.on_every_rank(group, "allocating", allocate)
        own.exchange = StandIn(group, most_tokens, fault, slow_from)
        return own.exchange

    def time_in_graph(call):
        if call.func != own.exchange.add_rms_norm:
            return 8e-6, f"NCCL's, of {len(call.args[1])}"
        return 9e-6 if len(call.args[0]) >= own.exchange.slow_from else 3e-6, "the exchange's"

    def run(group):
        all_reduce.choose_all_reduce(group, OPERATIONS, WIDTH)
        if group.exchange:
            assert (group.exchange.patience_seconds, group.exchange.traps) == (600, True)
        assert group.held_graph == (None if fault else "NCCL's, of 1")
        return group.all_reduce_method

    monkeypatch.setattr(all_reduce, "connect", connect)
    monkeypatch.setattr(all_reduce, "time_in_graph", time_in_graph)
    with capture_logs() as logs:
        return on_ranks(size, run), logs


@pytest.mark.parametrize(
    ("size", "slow_from", "chosen"),
    [
        (2, 10**6, "peer memory up to 1024 tokens"),
        (4, 10**6, "peer memory up to 512 tokens"),
        (2, 100, "peer memory up to 32 tokens"),
        (2, 1, "gloo"),
    ],
)
def test_peer_memory_serves_as_far_as_it_is_faster_on_the_slowest_rank(monkeypatch, size, slow_from, chosen):
    methods, [event] = choices(monkeypatch, size, slow_from=slow_from)
    assert methods == [chosen] * size and event["chosen"] == chosen


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no memory", "allocating failed on rank 1: none left"),
        ("raises", "the check against NCCL failed on rank 1: no such link"),
        ("stale", "the check against NCCL failed on rank 1: the results differ at 1024 tokens"),
    ],
)
def test_one_rank_s_fault_leaves_every_rank_without_peer_memory(monkeypatch, fault, cause):
    methods, logs = choices(monkeypatch, fault=fault)
    assert methods == ["gloo"] * 2 and cause in [event["cause"] for event in logs]


def test_ranks_on_different_hosts_never_try_to_meet(monkeypatch):
    monkeypatch.setattr(peer_memory.socket, "gethostname", lambda: threading.current_thread().name)
    monkeypatch.setattr(peer_memory, "CudaOperations", SimpleNamespace)

    def run(group):
        with pytest.raises(peer_memory.Unusable, match="different hosts"):
            peer_memory.connect(group, SimpleNamespace(), 8, WIDTH)

    on_ranks(2, run)
