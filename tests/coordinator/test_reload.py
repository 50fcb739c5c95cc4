"""Replacing the weights under load, on fake replicas."""

import asyncio
import json
import shutil
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import moray
from moray._channel import with_key
from moray_coordinator.chat.conversation import Chat
from moray_coordinator.errors import Unavailable
from moray_coordinator.generation.request import Request
from moray_coordinator.replicas import generation
from moray_coordinator.replicas.replica import check_cards
from moray_protos import cluster_pb2 as pb
from moray_protos.cluster_pb2_grpc import ClusterStub
from moray_protos.replica_pb2 import TokenizerLoaded
from moray_worker.contract.errors import StartupError
from tests.api.formats import write_thinker
from tests.cli.running import run_moray
from tests.coordinator.fake_fleet import FakeFleet, MortalReplica
from tests.coordinator.harness import run
from tests.end_to_end.watching import status_of
from tests.support.checkpoints import write_checkpoint
from tests.waiting import wait_until

PROMPT = [7, 8, 9]


def with_other_weights(folder, copy):
    shutil.copytree(folder, copy)
    content = bytearray((copy / "model.safetensors").read_bytes())
    content[-2] ^= 1
    (copy / "model.safetensors").write_bytes(content)
    return copy


@pytest.fixture
def newer(folder, tmp_path):
    return with_other_weights(folder, tmp_path / "newer")


def begin(server, model, key="admin"):
    with grpc.insecure_channel(server.address) as channel:
        ClusterStub(with_key(channel, key)).Reload(pb.ReloadRequest(model=str(model)), timeout=60)


def outcome(server):
    wait_until(lambda: status_of(server.address).reload_state in ("done", "failed"))
    wait_until(lambda: not server.fleet.is_changing)
    return status_of(server.address)


def locations(server):
    return [replica.version.location for replica in server.fleet.replicas]


@pytest.mark.parametrize(("replicas", "gpus"), [(1, 1), (1, 2), (3, 3), (3, 4)])
def test_no_request_is_lost_or_meets_two_versions(folder, newer, replicas, gpus):
    # With no time to drain, every request that can move does.
    with FakeFleet(
        folder, gpus, admin_key="admin", data_parallel_size=replicas, shutdown_timeout=0
    ) as server:
        stopping, fewest_ready = threading.Event(), [replicas]

        def keep_asking():
            while not stopping.is_set():
                assert server.client.generate(PROMPT, max_tokens=60, n=3).token_ids == PROMPT * 20
                fewest_ready.append(len(server.pool.links))

        with ThreadPoolExecutor(8) as clients:
            asking = [clients.submit(keep_asking) for _ in range(8)]
            try:
                for model in (newer, folder):
                    begin(server, model)
                    assert outcome(server).reload_state == "done"
                    server.wait_for(replicas)
                    assert locations(server) == [str(model)] * replicas
            finally:
                stopping.set()
        for each in asking:
            each.result()
        met = defaultdict(set)
        for request_id, location in server.served:
            met[request_id].add(location)
        assert {len(each) for each in met.values()} == {1}
        assert min(fewest_ready) >= replicas - (gpus == replicas)


@pytest.mark.parametrize("gpus", [1, 2])
def test_the_last_old_replica_is_restarted_to_finish_its_replies(folder, newer, gpus):
    with FakeFleet(folder, gpus, admin_key="admin", shutdown_timeout=0) as server:
        stream = server.client.stream(PROMPT, max_tokens=300)
        tokens, old = next(stream).token_ids, server.replicas[0]
        old.paused = True
        begin(server, newer)
        wait_until(lambda: server.fleet.replicas[0].state == "draining")
        old.broken = True
        assert tokens + [token for chunk in stream for token in chunk.token_ids] == PROMPT * 100
        assert [location for _, location in server.served] == [str(folder)] * 2
        assert outcome(server).reload_state == "done"


def test_an_old_replica_gets_back_the_gpu_that_a_new_one_took_while_it_was_down(folder, newer):
    with FakeFleet(folder, 2, admin_key="admin") as server:
        stream = server.client.stream(PROMPT, max_tokens=300)
        tokens, old = next(stream).token_ids, server.replicas[0]
        old.paused = True
        begin(server, newer)
        wait_until(lambda: server.fleet.replicas[0].state == "draining")
        server.gpus, old.broken = 1, True
        assert tokens + [token for chunk in stream for token in chunk.token_ids] == PROMPT * 100
        assert {location for _, location in server.served} == {str(folder)}
        assert outcome(server).reload_state == "done" and locations(server) == [str(newer)]


@pytest.mark.parametrize("patience", [60, 0])
def test_the_old_weights_wait_for_a_reader_who_may_cut_a_thought_short(tmp_path, monkeypatch, patience):
    monkeypatch.setattr(generation, "_READER_SECONDS", patience)
    folder = write_thinker(tmp_path / "thinker")
    chat = Chat([{"role": "user", "content": "Hi"}])
    request = Request([chat], {"thinking_token_budget": 2, "max_tokens": 6, "ignore_eos": True})

    async def submit():
        return (await server.coordinator.replies_to(request)).__enter__()

    async def read():
        try:
            return await replies.wholes()
        finally:
            replies.__exit__(None, None, None)

    with FakeFleet(folder, 2, admin_key="admin", shutdown_timeout=0) as server:
        replies = run(submit())
        wait_until(lambda: replies.all[0].generation.ending)
        begin(server, with_other_weights(folder, tmp_path / "newer"))
        wait_until(lambda: [each.version.location for each in server.pool.links] == [str(tmp_path / "newer")])
        if patience:
            time.sleep(0.3)  # Several of the fleet's turns, in which it must not remove the old replica.
            [whole] = run(read())
            assert len(whole.token_ids) == 6 and replies.usage.reasoning_tokens == 2
            assert [location for _, location in server.served] == [str(folder)] * 2
        assert outcome(server).reload_state == "done"
        if not patience:
            with pytest.raises(Unavailable, match="can no longer be loaded"):
                run(read())


def test_when_the_old_weights_are_gone_only_replies_that_had_begun_fail(folder, newer):
    with FakeFleet(folder, 1, admin_key="admin") as server, ThreadPoolExecutor() as clients:
        begun = server.client.stream(PROMPT, max_tokens=5000)
        next(begun)
        server.replicas[0].paused = True
        waiting = clients.submit(server.client.generate, PROMPT, max_tokens=3)
        wait_until(lambda: len(server.served) == 2)
        server.broken.add(str(folder))
        server.replicas[0].broken = True
        begin(server, newer)
        with pytest.raises(moray.MorayError, match="can no longer be loaded"):
            list(begun)
        assert waiting.result().token_ids == PROMPT and outcome(server).reload_state == "done"


@pytest.mark.parametrize("gpus", [2, 3])
def test_the_old_weights_serve_on_when_the_new_do_not_load(folder, newer, gpus):
    with FakeFleet(folder, gpus, admin_key="admin", data_parallel_size=2) as server:
        before = status_of(server.address).checkpoint
        server.broken.add(str(newer))
        begin(server, newer)
        status = outcome(server)
        assert (status.reload_state, status.checkpoint) == ("failed", before)
        assert "fallen off the bus" in status.reload_failure
        server.wait_for(2)
        assert locations(server) == [str(folder)] * 2


def test_the_old_weights_are_still_found_once_their_link_leads_to_new_ones(folder, newer, tmp_path):
    (current := tmp_path / "current").symlink_to(folder)
    with FakeFleet(current, 1, admin_key="admin") as server:
        current.unlink()
        current.symlink_to(newer)
        server.broken.add(str(newer))
        begin(server, "")
        assert outcome(server).reload_state == "failed"
        server.wait_for(1)
        assert locations(server) == [str(folder)]


def test_anything_but_new_weights_is_refused_before_a_replica_is_touched(folder, newer, tmp_path):
    def edited(name, edit):
        copy = with_other_weights(folder, tmp_path / name)
        content = json.loads((copy / name).read_text())
        edit(content)
        (copy / name).write_text(json.dumps(content))
        return copy

    (newer / "model.safetensors").write_bytes((newer / "model.safetensors").read_bytes()[:-9])
    refusals = {
        write_checkpoint(tmp_path / "deeper", "llama", num_hidden_layers=5): "architecture",
        edited("tokenizer.json", lambda content: content["model"]["merges"].pop()): "tokenizer",
        edited("config.json", lambda content: content.update(eos_token_id=77)): "end tokens",
        newer: "cut short",
        tmp_path / "absent": "there is no folder",
    }
    with FakeFleet(folder, admin_key="admin") as server:
        for model, cause in refusals.items():
            with pytest.raises(grpc.RpcError, match=cause):
                begin(server, model)
        with pytest.raises(grpc.RpcError, match="needs the --admin-key"):
            begin(server, folder, key="other")
        assert len(server.launches) == 1


def test_the_command_reads_the_served_folder_afresh(folder, newer):
    with FakeFleet(folder, admin_key="admin") as server:
        before = status_of(server.address).checkpoint
        shutil.copy(newer / "model.safetensors", folder)
        printed = run_moray("reload", "--wait", "--server", server.address, "--admin-key", "admin").stdout
        [replica] = status_of(server.address).replicas
        assert replica.checkpoint != before and printed.endswith(f"checkpoint {replica.checkpoint:.12}\n")


def test_a_replica_is_ready_only_once_it_takes_requests(folder, monkeypatch):
    asked, loaded = threading.Event(), threading.Event()

    async def load_slowly(replica, request, context):
        asked.set()
        await asyncio.to_thread(loaded.wait, 60)
        return TokenizerLoaded()

    with FakeFleet(folder) as server:
        monkeypatch.setattr(MortalReplica, "LoadTokenizer", load_slowly)
        server.scale(2)
        assert asked.wait(60)
        states = [each.state for each in status_of(server.address).replicas]
        loaded.set()
        assert states == ["ready", "starting"]
        server.wait_for(2)


def test_a_replica_of_unlike_cards_is_refused():
    check_cards(["NVIDIA H200"] * 2)
    with pytest.raises(StartupError, match="rank 1 has NVIDIA L4"):
        check_cards(["NVIDIA H200", "NVIDIA L4"])
