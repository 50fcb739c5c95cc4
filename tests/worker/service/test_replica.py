import functools
import os
import random
import signal
import subprocess
import sys
import time

import grpc
import psutil
import pytest

from moray_coordinator.keyed_channel import KeyedChannel
from moray_protos.replica_pb2 import Ending, InfoRequest, TimeDecodeRequest
from moray_protos.replica_pb2_grpc import ReplicaStub
from moray_worker.contract.settings import EngineSettings
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.oracle import Oracle
from tests.worker.execution.driving import Reply, assert_greedy_like, greedy_requests
from tests.worker.service import spy
from tests.worker.service.replicas import Host, Stream, launch, start_replica, submission, wait_until


@pytest.fixture(scope="module")
def hosts():
    hosts = [Host() for _ in range(4)]
    yield hosts
    for host in hosts:
        host.kill()


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: write_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def settings(folder_of):
    def make(ranks, name="llama", **flags):
        flags = {"model": str(folder_of(name)), "max_num_seqs": 4, "kv_cache_tokens": 4096} | flags
        return EngineSettings(device="cpu", tensor_parallel_size=ranks, **flags)

    return make


def test_a_replica_obeys_only_its_own_coordinator(hosts, settings):
    channel = grpc.insecure_channel(launch(hosts, settings(2), secret="its-own")[0].address)
    for key in (None, "another"):
        stranger = ReplicaStub(KeyedChannel(channel, key))
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            stranger.GetInfo(InfoRequest(), timeout=60)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(stranger.Exchange(iter([]), timeout=60))
    with Stream(ReplicaStub(KeyedChannel(channel, "its-own"))) as stream:
        stream.run([submission(1, [5, 6], 3)])
    assert len(stream.tokens[1]) == 3


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("ranks", [2, 4])
def test_sharded_models_match_transformers(hosts, settings, folder_of, name, ranks):
    stub = start_replica(hosts, settings(ranks, name, kv_cache_tokens=112, max_num_batched_tokens=11))
    requests = greedy_requests((1, 15, 30, 47), 22)
    submissions = [submission(each.id, each.prompt, each.max_tokens, logprobs=0) for each in requests]
    with Stream(stub) as stream:
        stream.run(submissions[:3])
        stream.run(submissions[3:])
        assert stream.read_until_idle().preemptions
    replies = [Reply(stream.tokens[each.id], stream.logprobs[each.id]) for each in requests]
    assert_greedy_like(Oracle(folder_of(name)), requests, replies)


def test_a_slow_rank_follows_the_same_plans_through_cancellations(hosts, settings):
    stub, rng = start_replica(hosts, settings(2, max_num_batched_tokens=16)), random.Random(0)
    hosts[0].call(spy.install, 0, 1)
    hosts[1].call(spy.install, 0.05, 2)
    doomed = set(rng.sample(range(100), 80))
    with Stream(stub) as stream:
        for index in range(100):
            length = 4000 if index in doomed else 2
            late = [index - 5] if index - 5 in doomed else []
            stream.send(
                [submission(index, [7] * rng.randint(1, 20), length, temperature=1, seed=index)], late
            )
            time.sleep(0.02)
        stream.send(cancellations=doomed)
        stream.read_until(lambda: set(stream.endings) == set(range(100)) - doomed)
        beat = stream.read_until_idle()
    assert (beat.free_slots, beat.free_pages) == (beat.total_slots, beat.total_pages)
    steps = hosts[0].call(spy.steps)
    assert steps == hosts[1].call(spy.steps) and len(steps) == beat.planned_steps


def test_ranks_with_different_global_seeds_share_one_token_history(hosts, settings):
    stub = start_replica(hosts, settings(2))
    for index in range(2):
        hosts[index].call(spy.install, 0, index)
    with Stream(stub) as stream:
        stream.run([submission(1, [5], 200, temperature=1, seed=9)])
        stream.read_until_idle()
    assert len(set(stream.tokens[1])) > 20
    for host in hosts[:2]:
        assert [token for _, (token,) in host.call(spy.steps)] == stream.tokens[1]


def test_information_refusals_and_timing(hosts, settings):
    stub = start_replica(hosts, settings(2, "falcon-h1", kv_cache_tokens=256))
    info = stub.GetInfo(InfoRequest())
    assert (info.max_model_len, info.max_num_seqs, info.cards) == (256, 4, ["cpu", "cpu"])
    assert (info.dtype, info.kernels["ssu"]) == ("float32", "reference")
    timing = stub.TimeDecode(TimeDecodeRequest(rows=2, context=40))
    assert timing.steps == 50 and timing.seconds > 0
    with pytest.raises(grpc.RpcError, match="need a KV cache of") as refusal:
        stub.TimeDecode(TimeDecodeRequest(rows=4, context=100))
    assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    with Stream(stub) as stream:
        # Five MiB, which gRPC's default limit would answer by ending the whole stream.
        stream.run(
            [submission(1, [300] * (5 * 2**19), 5), submission(2, [1] * 300, 5), submission(3, [1] * 5, 5)]
        )
    assert [stream.endings[i].reason for i in (1, 2, 3)] == [Ending.REFUSED, Ending.REFUSED, Ending.LENGTH]


def test_there_is_one_stream_and_closing_it_frees_its_requests(hosts, settings):
    stub = start_replica(hosts, settings(1, "gpt-oss", kv_cache_tokens=100_000))
    with Stream(stub) as stream:
        stream.send([submission(index, [5], 90_000) for index in range(6)])
        stream.read_until(lambda: stream.tokens[0])
        with pytest.raises(grpc.RpcError, match="ALREADY_EXISTS"), Stream(stub):
            pass
    with Stream(stub) as stream:
        beat = stream.read_until_idle()
        assert (beat.free_slots, beat.free_pages, stream.tokens) == (beat.total_slots, beat.total_pages, {})
        stream.run([submission(0, [5], 3)])
    assert len(stream.tokens[0]) == 3


def test_a_start_up_error_comes_back_as_one_line(hosts, settings):
    errors = {status.error for status in launch(hosts, settings(2, kv_cache_tokens=2**34))} - {None}
    (error,) = errors
    assert error.startswith("too little memory") and "\n" not in error


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_failed_step_ends_the_stream(hosts, settings, culprit):
    with Stream(start_replica(hosts, settings(2))) as stream:
        hosts[culprit].call(spy.fail_next_step)
        with pytest.raises(grpc.RpcError, match=f"rank {culprit}") as ending:
            stream.run([submission(1, [5], 5)])
    assert ending.value.code() == grpc.StatusCode.UNAVAILABLE
    assert "illegal memory access" in wait_until(lambda: hosts[culprit].call("status").error)


def test_the_heartbeat_shows_a_frozen_rank(hosts, settings):
    with Stream(start_replica(hosts, settings(2))) as stream:
        os.kill(hosts[1].process.pid, signal.SIGSTOP)
        try:
            stream.read_until(lambda: stream.heartbeat.silent_seconds[1] > 1)
            stream.send([submission(1, [5], 5)])
            stream.read_until(lambda: stream.heartbeat.planned_steps)
            assert stream.heartbeat.finished_steps == [0, 0]
        finally:
            os.kill(hosts[1].process.pid, signal.SIGCONT)
        stream.read_until(lambda: stream.endings)
        assert stream.read_until_idle().finished_steps == [5, 5]


@pytest.mark.parametrize("busy", [False, True])
def test_a_dead_rank_ends_the_stream_within_10_seconds(hosts, settings, busy):
    with Stream(start_replica([hosts[0], hosts[-1]], settings(2))) as stream:
        if busy:
            stream.send([submission(1, [5], 4000)])
            stream.read_until(lambda: stream.tokens[1])
        hosts.pop().kill()
        hosts.insert(2, Host())
        deadline = time.monotonic() + 10
        with pytest.raises(grpc.RpcError) as ending:
            stream.read_until(lambda: time.monotonic() > deadline)
    assert ending.value.code() == grpc.StatusCode.UNAVAILABLE
    assert wait_until(lambda: hosts[0].call("status").error)


def test_a_rank_dies_with_its_parent():
    rank = (
        "import time; from moray_worker.entry import Rank;"
        "from moray_worker.contract.settings import EngineSettings;"
        "import os; Rank(EngineSettings(model='m'), 0); print(os.getpid(), flush=True); time.sleep(120)"
    )
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {rank!r}])"
    with subprocess.Popen([sys.executable, "-c", parent], stdout=subprocess.PIPE) as process:
        orphan = psutil.Process(int(process.stdout.readline()))
        process.kill()

    def gone():
        try:
            return orphan.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(gone, 15)
