"""Starts that fail, ranks that die, and what is left afterwards."""

import json
import re
import shutil
import signal
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

import moray
from tests.cli.running import moray_command, run_moray
from tests.coordinator.harness import health_of
from tests.end_to_end.live_server import LiveServer
from tests.end_to_end.watching import GREEDY, Stream, events_in, status_of
from tests.support.checkpoints import write_checkpoint
from tests.waiting import wait_until

ON_CPU = ("--device", "cpu")
PROMPT = [7, 8, 9]


def ray_folder_of(server):
    [raylet] = [process for process in server.descendants() if process.name() == "raylet"]
    return Path(raylet.environ()["HOME"])


def endless_stream(client):
    stream = client.stream([7, 8, 9], ignore_eos=True)
    next(stream)
    return stream


def ranks_of(server):
    return [
        psutil.Process(rank.pid) for replica in status_of(server.address).replicas for rank in replica.ranks
    ]


def test_a_lone_replica_is_replaced_then_joined_by_another_and_ctrl_c_drains_both(folder, check_greedy):
    with LiveServer(folder, *ON_CPU, "--admin-key", "k3y", "--rank-timeout-seconds", 4) as server:
        client, ray_folder = server.wait_until_serving(), ray_folder_of(server)
        if version("ray").startswith("2.61."):
            scripts = {Path(word).name for each in server.descendants() for word in each.cmdline()[:4]}
            assert {name for name in scripts if name.endswith(".py")} == {"janitor.py", "log_monitor.py"}
        [killed] = ranks_of(server)
        stream = Stream(client, PROMPT, 200)
        killed.kill()
        assert server.wait_for_event("replica lost")["requests"] == 1
        assert health_of(server.address) == "NOT_SERVING"
        check_greedy(PROMPT, stream.finish(), 200)

        # An idle rank that freezes is noticed too, and scaling goes on meanwhile.
        [frozen] = ranks_of(server)
        frozen.suspend()
        scaling = ["scale", 2, "--server", server.address, "--admin-key", "k3y", "--wait"]
        run_moray(*scaling)
        wait_until(lambda: not frozen.is_running())
        wait_until(lambda: [each.state for each in status_of(server.address).replicas] == ["ready"] * 2, 200)
        assert "silent" in events_in(server.log(), "replica lost")[1]["cause"]
        assert len(server.ranks()) == 2

        streams = [Stream(client, PROMPT, 100) for _ in range(2)]
        server.interrupt()
        for stream in streams:
            check_greedy(PROMPT, stream.finish(), 100)
        assert server.process.wait(60) == 0
        assert "draining" in [json.loads(line)["event"] for line in server.log().splitlines()]
        wait_until(lambda: not server.descendants(), seconds=15)
        assert not ray_folder.exists()


def test_replaced_files_change_no_reply_until_a_reload(folder, tmp_path, check_greedy):
    served = write_checkpoint(tmp_path, "nemotron-h", seed=1, max_position_embeddings=65536)
    with LiveServer(served, *ON_CPU, "--admin-key", "k3y") as server:
        client, admin = server.wait_until_serving(), ("--server", server.address, "--admin-key", "k3y")

        def reply():
            return client.generate(PROMPT, max_tokens=20, skip_prefix_cache=True, **GREEDY).token_ids

        before = reply()
        shutil.copy(folder / "model.safetensors", served)  # In place, so a mapping would see it.
        run_moray("scale", 2, *admin)
        assert "`moray reload`" in server.wait_for_event("replica did not start")["cause"]
        assert reply() == before
        run_moray("scale", 1, *admin)
        run_moray("reload", "--wait", *admin)
        assert reply() != before
        check_greedy(PROMPT, reply(), 20)

        # With no head, nothing could be restarted.
        next(each for each in server.descendants() if each.name() == "gcs_server").kill()
        assert server.process.wait(40) == 1
        assert "moray: error: Ray's head has died" in server.log()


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


def test_generate_prints_only_the_reply_and_no_process_of_it_connects_beyond_loopback(folder, tmp_path):
    flags = ["--model", folder, *ON_CPU, "-tp", 2, "--max-tokens", 5, "--ignore-eos", "--json"]
    trace = tmp_path / "trace"
    tracer = ["strace", "-f", "--seccomp-bpf", f"--output={trace}", "--trace=connect,sendto,sendmsg,sendmmsg"]
    can_trace = shutil.which("strace") and not subprocess.run([*tracer, "true"]).returncode
    command = (tracer if can_trace else []) + moray_command("generate", "Hi", *flags)
    reply = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=500).stdout)
    assert (len(reply["token_ids"]), len(reply["logprobs"]), reply["finish_reason"]) == (5, 5, "length")
    if not can_trace:
        pytest.skip("the reply is right, but tracing the connections needs strace")
    peers = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', trace.read_text()))
    assert {"127.0.0.1"} <= peers <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize("mode", [("--input-len", 20, "--output-len", 8), ("--at-context", 100)])
def test_bench_needs_only_a_config(folder, tmp_path, mode):
    for name in ("config.json", "hf_quant_config.json"):
        shutil.copy(folder / name, tmp_path)
    flags = ["--load-format", "dummy", "--routing", "uniform", "--rows", "1,3", "--json", *ON_CPU, *mode]
    results = [json.loads(line) for line in run_moray("bench", tmp_path, *flags).stdout.splitlines()]
    assert [(result["row"], result["card"]) for result in results] == [("1", "cpu"), ("3", "cpu")]
    assert all(result["tok_s"] > 0 for result in results)
