"""`moray serve --ray-address` on a cluster of two hosts that offer one CPU, and so one rank, each."""

import sys

import psutil
import pytest

import moray
from tests.end_to_end.hosts import network_of, terminate
from tests.end_to_end.watching import GREEDY, Stream, status_of, wait_for_event
from tests.waiting import wait_until

TOKEN = {"RAY_AUTH_TOKEN": "a token for this test alone"}
PROMPT = [7, 8, 9, 10]

# Two replicas of two half-CPU ranks. Each fits on one node.
PLACE_HALVES = """
import asyncio, ray
from moray_coordinator.cluster.reservation import Reservation
ray.init("first:6379")
for reservation in [Reservation(2, 0.5, 0), Reservation(2, 0.5, 0)]:
    asyncio.run(reservation.acquire(print))
groups = [each for each in ray.util.placement_group_table().values() if each["state"] == "CREATED"]
print("nodes:", [len(set(group["bundles_to_node_id"].values())) for group in groups])
"""


@pytest.fixture(scope="module")
def cluster(folder):
    volumes = {name: {"/srv/tiny": folder, "/srv/next": folder} for name in ("first", "second")}
    with network_of("first", "second", volumes=volumes) as (first, second):
        offer = ["--num-cpus", 1, "--num-gpus", 0]
        head = first.start(["moray", "node", "--head", "first:6379", *offer], TOKEN)
        second.start(["moray", "node", "first:6379", *offer], TOKEN)
        yield first, second, first.publish("127.0.0.1", 50051), head


def serve(host, *flags):
    return host.start(["moray", "serve", "/srv/tiny", "--ray-address", "first:6379", *flags], TOKEN)


def test_ray_refuses_a_server_with_another_token(cluster):
    command = ["moray", "serve", "/srv/tiny", "--ray-address", "first:6379"]
    server = cluster[0].start(command, {"RAY_AUTH_TOKEN": "another"})
    assert server.wait(300) == 1
    assert server.log.read_text().splitlines()[-1].startswith("moray: error: cannot join the Ray cluster")


def test_a_replica_spans_nodes_only_where_it_must_and_reloads_with_no_room_to_spare(cluster, check_greedy):
    first, second, address, _ = cluster
    server = serve(first, "-tp", 2, "--admin-key", "k3y")
    wait_for_event(server, server.log, "serving")
    [replica] = status_of(address).replicas
    assert {rank.node for rank in replica.ranks} == {first.address, second.address}
    with moray.Client(address, timeout=300) as client:
        check_greedy(PROMPT, client.generate(PROMPT, max_tokens=20, **GREEDY).token_ids, 20)
        # There is no room for a second replica, so this one must go first.
        reloading = first.start(["moray", "reload", "/srv/next", "--wait", "--admin-key", "k3y"], {})
        while reloading.poll() is None:
            check_greedy(PROMPT, client.generate(PROMPT, max_tokens=5, **GREEDY).token_ids, 5)
        assert reloading.returncode == 0 and "resources are short" in server.log.read_text()
    assert terminate(server) == 0

    placing = first.start([sys.executable, "-c", PLACE_HALVES], TOKEN)
    placing.wait(200)
    assert "nodes: [1, 1]" in placing.log.read_text()


def test_streams_outlive_a_node_and_its_replica_says_what_it_waits_for(cluster, check_greedy):
    first, second, address, head = cluster
    server = serve(first, "-dp", 2, "--rank-timeout-seconds", 4)
    wait_for_event(server, server.log, "serving")
    wait_until(lambda: [each.state for each in status_of(address).replicas] == ["ready"] * 2, seconds=200)
    with moray.Client(address, timeout=300) as client:
        streams = [Stream(client, PROMPT, 300) for _ in range(2)]
        second.vanish()
        for stream in streams:
            check_greedy(PROMPT, stream.finish(), 300)
        assert wait_for_event(server, server.log, "replica lost")["requests"] == 1

        shortage = wait_for_event(server, server.log, "resources are short")
        assert shortage["cause"].startswith("waiting for 1 CPU (the cluster has ")
        assert sorted(each.state for each in status_of(address).replicas) == ["ready", "waiting"]
        check_greedy(PROMPT, client.generate(PROMPT, max_tokens=5, **GREEDY).token_ids, 5)

    # With no Ray node of its own it could restart nothing, so it must not stay alive.
    # The head would soon follow its raylet. Killed first, it leaves every call of the clean-up unanswered.
    programs = {each.name(): each for each in psutil.Process(head.pid).children(recursive=True)}
    programs["gcs_server"].kill()
    programs["raylet"].kill()
    assert server.wait(120) == 1
    assert "moray: error: this host's Ray node has died" in server.log.read_text()
