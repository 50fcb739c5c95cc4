"""The life of one rank: join the others, start a runner, and then lead or follow."""

import gc
import os
from concurrent.futures import Future

import structlog
import torch

from moray_protos import replica_pb2
from moray_worker.contract.errors import StartupError
from moray_worker.contract.settings import EngineSettings
from moray_worker.contract.status import Listeners, Rendezvous, Reporter
from moray_worker.describe.fingerprint import fingerprint
from moray_worker.describe.metadata import open_model
from moray_worker.execution.engine import Engine
from moray_worker.execution.runner import Runner
from moray_worker.execution.staging import Staging
from moray_worker.layers.collectives import join_group
from moray_worker.service.channel import Followers, Leader, RankLost
from moray_worker.service.loop import EngineLoop
from moray_worker.service.messages import describe
from moray_worker.service.server import ReplicaService, serve
from moray_worker.startup.start import choose_device, start_runner

log = structlog.get_logger()

_LAST_WORDS_SECONDS = 5.0
# A rank waits for a slower one's load in a collective. The coordinator notices a dead one much sooner.
_GROUP_SECONDS = 3600.0


def _check_files(settings: EngineSettings, host: str, expected: str | None) -> None:
    checkpoint = open_model(settings)
    if expected and (found := fingerprint(checkpoint)) != expected:
        raise StartupError(
            f"{settings.model} on {host} holds checkpoint {found:.12}, and this server's is {expected:.12}; "
            "put the same files on every node, or serve the new ones with `moray reload`"
        )


def run_rank(
    settings: EngineSettings,
    rank: int,
    host: str,
    expected: str | None,
    meeting: Future[tuple[Rendezvous, Listeners | None]],
    reporter: Reporter,
) -> None:
    """Returns only when the replica has failed. The `meeting` comes once every rank has the files."""
    size, device = settings.tensor_parallel_size, choose_device(settings)
    reporter.progress("fetching the model's files")
    _check_files(settings, host, expected)
    reporter.prepared(torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu")
    rendezvous, listeners = meeting.result()
    if device.type == "cpu":
        cores = len(os.sched_getaffinity(0))
        torch.set_num_threads(max(1, min(cores // size, torch.get_num_threads())))  # Or OMP_NUM_THREADS.
    reporter.progress("joining the other ranks" if size > 1 else "starting")
    store = (rendezvous.host, rendezvous.store_port)
    listener = listeners[0] if listeners else None
    group = join_group(
        rank,
        size,
        store,
        device,
        listener=listener,
        host=host,
        file=rendezvous.store_file,
        timeout_seconds=_GROUP_SECONDS,
    )
    runner = start_runner(settings, group=group, progress=reporter.progress)
    if expected:  # They may have been replaced while they were read.
        _check_files(settings, host, expected)
    info = describe(runner)
    _quieten_garbage_collector()
    secret = rendezvous.secret
    try:
        if listeners:
            _lead(runner, Followers(listeners[1], size, secret), info, host, secret, reporter)
        else:
            leader = Leader((rendezvous.host, rendezvous.plan_port), rank, secret)
            reporter.ready()
            follow(runner, leader)
    except RankLost as loss:
        reporter.fail(str(loss))


def _lead(
    runner: Runner,
    followers: Followers,
    info: replica_pb2.ReplicaInfo,
    host: str,
    secret: str,
    reporter: Reporter,
) -> None:
    loop = EngineLoop(Engine(runner, followers.publish))

    def fail(cause: str) -> None:
        reporter.fail(cause)
        loop.fail(cause)

    followers.watch(on_loss=fail)
    server, address = serve(ReplicaService(loop, followers, info), host, secret)
    log.info(
        "replica ready",
        card=info.cards[0],
        max_model_len=info.max_model_len,
        max_num_seqs=info.max_num_seqs,
        kv_cache_tokens=info.kv_cache_tokens,
        kernels=dict(sorted(info.kernels.items())),
    )
    reporter.ready(address)
    try:
        loop.run()
    except RankLost as loss:
        fail(str(loss))
    except Exception as error:
        log.exception("step failed")
        fail(f"a step failed on rank 0: {type(error).__name__}: {error}".strip().partition("\n")[0])
    finally:
        followers.close()
        server.stop(_LAST_WORDS_SECONDS).wait()


def follow(runner: Runner, leader: Leader) -> None:
    """Executes rank 0's plans, with two steps in flight like rank 0, until that rank is lost."""
    in_flight: Staging | None = None
    try:
        while True:
            plan = leader.next_plan()
            launched = runner.sample(plan, runner.forward(plan)) if plan else None
            if in_flight:
                in_flight.wait()
                leader.finished_steps += 1
            in_flight = launched
    finally:
        leader.close()


def _quieten_garbage_collector() -> None:
    # A step makes thousands of short-lived objects and no cycles. At the default threshold it would set
    # off collections that walk every request's tokens, and each pause would leave the GPU idle.
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000)
