import argparse
import asyncio
import itertools
import json
import operator
import os
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import redirect_stdout, suppress
from pathlib import Path

import aiohttp
import psutil

import moray
from tests.cli.running import run_moray
from tests.end_to_end.live_server import LiveServer
from tests.end_to_end.soak.clients import SECRET_PROMPT, Clients, make_cases
from tests.end_to_end.soak.verdicts import check_flat_memory, check_near_tie
from tests.end_to_end.watching import GREEDY, events_in, status_of
from tests.support.checkpoints import write_checkpoint
from tests.support.hostile import hostile_requests
from tests.support.oracle import Oracle
from tests.waiting import wait_until

CLIENTS = 64
KEY = "a-key-that-must-stay-out-of-the-log"
ADMIN_KEY = "another-key-that-must-stay-out-of-the-log"
SECONDS_BETWEEN_FAULTS = 24
LONGEST_PAUSE_SECONDS = 2
FAULTS = [("kill", 0), ("suspend", 1), ("kill", 1), ("suspend", 0)]
# The pages are too few for 32 of the longest requests, so some are preempted.
FLAGS = ["--device", "cpu", "-tp", 2, "-dp", 2, "--kv-cache-tokens", 2048, "--rank-timeout-seconds", 5]


def ready_replicas(server, states=("ready",)):
    return [replica for replica in status_of(server.address, KEY).replicas if replica.state in states]


def reload(server, folder):
    run_moray("reload", folder, "--wait", "--server", server.address, "--admin-key", ADMIN_KEY)


async def keep_reloading(server, folders, stopping):
    for count, folder in enumerate(itertools.cycle(folders)):
        if len(folders) == 1 or stopping.is_set():
            return count
        await asyncio.to_thread(reload, server, folder)


def pause_after_a_kill(server, rank):
    """The longest wait for a chunk, while the other replica is ready."""
    wait_until(lambda: len(ready_replicas(server)) == 2, seconds=300)
    wait_until(lambda: not any(each.running_requests for each in ready_replicas(server)))
    stream = server.client.stream(SECRET_PROMPT, max_tokens=1500, **GREEDY)
    next(stream)
    [busy] = wait_until(lambda: [each for each in ready_replicas(server) if each.running_requests])
    psutil.Process(busy.ranks[rank].pid).kill()
    # The stream has chunks from before the kill to give, and they come at once.
    times = [time.monotonic(), *(time.monotonic() for _ in itertools.islice(stream, 150))]
    stream.close()
    assert events_in(server.log(), "replica lost")[-1]["requests"] == 1
    return round(max(later - earlier for earlier, later in itertools.pairwise(times)), 3)


async def cause_faults(server, stopping):
    faults, hurt = Counter(), set()
    for turn, (action, rank) in enumerate(itertools.cycle(FAULTS)):
        due = time.monotonic() + SECONDS_BETWEEN_FAULTS / (1 if turn else 4)
        victims = []
        while not victims:
            await asyncio.sleep(max(0.5, due - time.monotonic()))
            if stopping.is_set():
                return faults
            ready = await asyncio.to_thread(ready_replicas, server, ("ready", "draining"))
            victims = [each for each in ready if each.total_slots and each.ranks[0].pid not in hurt]
        victim = victims[turn % len(victims)]
        hurt.add(victim.ranks[0].pid)
        with suppress(psutil.NoSuchProcess):  # A reload has just removed it.
            getattr(psutil.Process(victim.ranks[rank].pid), action)()
            faults[action] += 1


async def sample_memory(server, seconds):
    lasting = {each.name(): each for each in server.descendants() if each.name() in ("raylet", "gcs_server")}
    lasting["coordinator"] = psutil.Process(server.process.pid)
    samples, deadline = defaultdict(list), time.monotonic() + seconds
    while time.monotonic() < deadline:
        for name, process in lasting.items():
            samples[name].append(process.memory_info().rss / 2**20)
        for replica in await asyncio.to_thread(ready_replicas, server):
            with suppress(psutil.Error):
                samples["a rank 0"].append(psutil.Process(replica.ranks[0].pid).memory_info().rss / 2**20)
        await asyncio.sleep(1)
    return samples


async def send_hostile_requests(server, session, clients, expected):
    """Each at its size and at ten times that, while a few clients go on checking their replies."""
    outcomes, stopping, vocab_size = {}, asyncio.Event(), server.client.model_info().vocab_size
    async with asyncio.TaskGroup() as tasks:
        for number in range(CLIENTS // 16):
            tasks.create_task(clients.keep_asking(number, expected, stopping))
        for times in (1, 10):
            for name, make in hostile_requests(times, vocab_size).items():
                outcomes[f"{name} x {times}"] = (await make().send(session))[:100]
        stopping.set()
    return outcomes


async def run_load(server, folders, seconds, report):
    cases = make_cases(int(24 + seconds / 4), server.client.model_info().vocab_size)
    http_options = {"headers": {"Authorization": f"Bearer {KEY}"}, "timeout": aiohttp.ClientTimeout(300)}
    async with (
        moray.AsyncClient(server.address, timeout=300, api_key=KEY) as grpc_client,
        aiohttp.ClientSession(server.url, **http_options) as session,
    ):
        clients, stopping = Clients(grpc_client, session), asyncio.Event()
        undisturbed = [await asyncio.gather(*map(clients.ask, cases))]
        for folder in folders[1:]:
            await asyncio.to_thread(reload, server, folder)
            undisturbed.append(await asyncio.gather(*map(clients.ask, cases)))
        expected = dict(zip(cases, zip(*undisturbed, strict=True), strict=True))
        if seconds >= 300:  # They take minutes on CPU, and tests/api/test_hostile.py has the quick ones.
            report["hostile"] = await send_hostile_requests(server, session, clients, expected)
        assert not events_in(server.log(), "replica lost")
        ranks = (1,) if seconds < 300 else (0, 1)
        report["pause_seconds"] = [
            await asyncio.to_thread(pause_after_a_kill, server, rank) for rank in ranks
        ]
        async with asyncio.TaskGroup() as tasks:
            for number in range(CLIENTS):
                tasks.create_task(clients.keep_asking(number, expected, stopping))
            faults = tasks.create_task(cause_faults(server, stopping))
            reloads = tasks.create_task(keep_reloading(server, folders, stopping))
            memory = await sample_memory(server, seconds)
            stopping.set()
    report |= {"requests": dict(sorted(clients.counts.items())), "faults": faults.result()}
    report |= {"reloads": reloads.result(), "replies_by_version": clients.by_version}
    return memory, [
        (case, [ids for ids, _ in expected[case]], tokens) for case, tokens in clients.differences
    ]


def is_at_rest(server):
    status = status_of(server.address, KEY)
    return not status.open_requests and all(
        each.total_slots and not (each.used_slots or each.used_pages or each.waiting_requests)
        for each in status.replicas
    )


def soak(folders, seconds, report):
    environment = {"MORAY_API_KEY": KEY, "MORAY_ADMIN_KEY": ADMIN_KEY, "OMP_NUM_THREADS": "1"}
    with LiveServer(folders[0], *FLAGS, "--log-level", "debug", environment=environment) as server:
        server.wait_until_serving(KEY)
        memory, differences = asyncio.run(run_load(server, folders, seconds, report))
        faults = report["faults"].total()
        # A reload may remove a frozen replica before it is missed.
        fewest_losses = faults // len(folders) + len(report["pause_seconds"])
        wait_until(lambda: len(events_in(server.log(), "replica lost")) >= fewest_losses)
        wait_until(lambda: is_at_rest(server), seconds=300)
        wait_until(lambda: len(server.ranks()) == 4)
        log = server.log()
    losses = events_in(log, "replica lost")
    report |= {"losses": len(losses), "requests_moved": sum(loss["requests"] for loss in losses)}
    report["different_replies"] = len(differences)
    assert faults >= seconds // 30 and report["requests_moved"] > len(losses)
    assert max(report["pause_seconds"]) < LONGEST_PAUSE_SECONDS
    assert all(report["replies_by_version"][number] for number in range(len(folders)))
    assert KEY not in log and ADMIN_KEY not in log and SECRET_PROMPT not in log
    report["memory_mib"] = check_flat_memory(memory)
    oracles = list(map(Oracle, folders)) if differences else []
    for case, expected, tokens in differences:
        agreed = [sum(itertools.takewhile(bool, map(operator.eq, each, tokens))) for each in expected]
        version = agreed.index(max(agreed))
        check_near_tie(oracles[version], case, expected[version], tokens)


def main():
    parser = argparse.ArgumentParser(description="Exits with an error unless every check holds.")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--log", default=os.devnull, help="A file for the server's log.")
    arguments, report = parser.parse_args(), {}
    try:
        with tempfile.TemporaryDirectory() as folder, open(arguments.log, "w") as log, redirect_stdout(log):
            folders = [
                write_checkpoint(
                    Path(folder, str(seed)), "nemotron-h", seed=seed, max_position_embeddings=2048
                )
                for seed in range(2 if arguments.seconds >= 300 else 1)  # A reload takes most of a minute.
            ]
            soak(folders, arguments.seconds, report)
    finally:
        print(json.dumps(report, indent=2))


main()
