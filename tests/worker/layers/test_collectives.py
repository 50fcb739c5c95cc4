import socket
import threading
from types import SimpleNamespace

import pytest
import torch

from moray_worker.contract.errors import StartupError
from moray_worker.layers.collectives import interface_of, join_group
from tests.support.ranks import CPU, on_ranks


@pytest.mark.parametrize("size", [1, 3])
def test_every_rank_gets_the_same_results(size):
    def run(group):
        def own():
            return torch.tensor([group.rank + 1])

        reductions = [group.all_reduce(own(), op).item() for op in ("sum", "min", "max")]
        return reductions, group.all_gather(own()).tolist(), group.broadcast(own()).item()

    values = range(1, size + 1)
    assert on_ranks(size, run) == [([sum(values), 1, size], [[value] for value in values], 1)] * size


def test_a_sum_in_order_starts_from_rank_0_and_is_rounded_once():
    # Each 2**-8 would be lost if rounded alone, and 2**-30 if it came before the two that cancel.
    terms = torch.tensor([[1, 1], [2**-8, -1], [2**-8, 2**-30]], dtype=torch.bfloat16)
    sums = on_ranks(3, lambda group: group.sum(terms[group.rank].clone(), in_order=True).tolist())
    assert sums == [[1 + 2**-7, 2**-30]] * 3


def test_a_rank_that_is_alone_waits_for_no_other_and_then_joins_them_again():
    def run(group):
        with group.alone():
            own = [group.sum(torch.ones(1), in_order=each).item() for each in (True, False)[: group.rank]]
        return own, group.all_reduce(torch.ones(1)).item()

    assert on_ranks(3, run) == [([], 3), ([1], 3), ([1, 1], 3)]


def test_a_wait_for_a_silent_rank_ends():
    given_up = threading.Event()

    def run(group):
        if group.rank == 0:
            return given_up.wait(30)
        with pytest.raises(RuntimeError, match="Timed out"):
            group.broadcast(torch.zeros(1))
        given_up.set()

    assert on_ranks(2, run, timeout_seconds=5)[0]


def test_a_rank_that_never_comes_stops_the_start():
    listener = socket.create_server(("127.0.0.1", 0))
    with pytest.raises(StartupError, match="rank 0 of 2 could not join"):
        join_group(0, 2, listener.getsockname(), CPU, listener=listener, timeout_seconds=0.5)


def test_nccl_is_given_the_interface_that_holds_the_ranks_address(monkeypatch):
    held = {"docker0": ["192.0.2.1"], "ib0": ["fe80::1", "198.51.100.7"]}
    interfaces = {name: [SimpleNamespace(address=each) for each in held[name]] for name in held}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    assert list(map(interface_of, ("198.51.100.7", "127.0.0.2", "203.0.113.1"))) == ["ib0", "lo", None]
