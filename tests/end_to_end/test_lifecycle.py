"""Starts that fail, ranks that die, and what is left afterwards."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest

import moray
from tests.cli.running import run_moray
from tests.coordinator.harness import health_of
from tests.end_to_end.live_server import LiveServer
from tests.support.checkpoints import write_checkpoint
from tests.waiting import wait_until

ON_CPU = ("--device", "cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), "nemotron-h", max_position_embeddings=65536)


def ray_folder_of(server):
    [raylet] = [process for process in server.descendants() if process.name() == "raylet"]
    return Path(raylet.environ()["HOME"])


def endless_stream(client):
    stream = client.stream([7, 8, 9], ignore_eos=True)
    next(stream)
    return stream


def test_a_killed_rank_ends_its_requests_and_then_ctrl_c_leaves_nothing(folder):
    with LiveServer(folder, *ON_CPU, "-tp", 2) as server:
        stream = endless_stream(server.wait_until_serving())
        ray_folder = ray_folder_of(server)
        _, victim = server.ranks()
        victim.kill()
        killed_at = time.monotonic()
        with pytest.raises(moray.MorayError, match="UNAVAILABLE: the replica was lost"):
            list(stream)
        assert time.monotonic() - killed_at < 10
        assert health_of(server.address) == "NOT_SERVING"
        wait_until(lambda: not server.ranks())

        server.interrupt()
        assert server.process.wait(60) == 0
        wait_until(lambda: not server.descendants(), seconds=15)
        assert not ray_folder.exists()


def test_a_frozen_rank_is_noticed_while_idle_and_removed(folder):
    with LiveServer(folder, *ON_CPU, "-tp", 2) as server:
        server.wait_until_serving()
        server.ranks()[0].suspend()
        assert "silent" in server.wait_for_event("replica lost")["cause"]
        assert health_of(server.address) == "NOT_SERVING"
        wait_until(lambda: not server.ranks())


def test_sigkill_while_loading_or_streaming_leaves_no_process_and_a_restart_works(folder):
    with LiveServer(folder, *ON_CPU, "-tp", 2) as server:
        wait_until(lambda: len(server.ranks()) == 2, seconds=200)
        ray_folder = ray_folder_of(server)
        server.process.kill()
        wait_until(lambda: not server.descendants(), seconds=15)
        assert not ray_folder.exists()

    with LiveServer(folder, *ON_CPU, "-tp", 2) as server:
        stream = endless_stream(server.wait_until_serving())
        assert len(server.ranks()) == 2
        server.process.kill()
        with pytest.raises(moray.MorayError, match="UNAVAILABLE"):
            list(stream)
        wait_until(lambda: not server.descendants(), seconds=15)


def test_a_signal_while_ray_starts_leaves_no_process(folder):
    with LiveServer(folder, *ON_CPU) as server:
        wait_until(lambda: any(process.name() == "gcs_server" for process in server.descendants()))
        server.process.terminate()
        wait_until(lambda: (server.descendants(), server.process.poll())[1] is not None)
        assert server.process.returncode == 128 + signal.SIGTERM
        wait_until(lambda: not server.descendants(), seconds=15)
        assert "Traceback" not in server.log()


def test_too_few_gpus_stop_the_start_with_one_line(folder):
    result = run_moray(
        "serve", folder, "--port", 0, "--grpc-port", 0, "--device", "cuda", "-tp", 64, status=1
    )
    assert result.stderr.splitlines()[-1].startswith("moray: error: too few GPUs: --tensor-parallel-size 64")
    assert "Traceback" not in result.stderr


def test_a_ranks_refusal_stops_the_start_with_one_line(folder):
    result = run_moray("generate", "Hi", "--model", folder, *ON_CPU, "--kv-cache-tokens", 2**34, status=1)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("moray: error: ")
    assert "memory" in last_line
    assert "Traceback" not in result.stderr


def test_generate_starts_its_own_server_and_prints_only_the_reply(folder):
    flags = ["--model", folder, *ON_CPU, "--max-tokens", 5, "--ignore-eos", "--json"]
    reply = json.loads(run_moray("generate", "Hi", *flags).stdout)
    assert (len(reply["token_ids"]), len(reply["logprobs"]), reply["finish_reason"]) == (5, 5, "length")


@pytest.mark.parametrize("mode", [("--input-len", 20, "--output-len", 8), ("--at-context", 100)])
def test_bench_needs_only_a_config(folder, tmp_path, mode):
    for name in ("config.json", "hf_quant_config.json"):
        shutil.copy(folder / name, tmp_path)
    flags = ["--load-format", "dummy", "--routing", "uniform", "--rows", "1,3", "--json", *ON_CPU, *mode]
    results = [json.loads(line) for line in run_moray("bench", tmp_path, *flags).stdout.splitlines()]
    assert [(result["row"], result["card"]) for result in results] == [("1", "cpu"), ("3", "cpu")]
    assert all(result["tok_s"] > 0 for result in results)
