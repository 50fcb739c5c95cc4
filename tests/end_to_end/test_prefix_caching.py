"""The prefix cache as clients see it: a real coordinator on real ranks, with no Ray."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from types import SimpleNamespace

import pytest

import moray
from moray_coordinator.frontends.http.server import serve_http
from moray_worker.contract.settings import EngineSettings
from tests.coordinator.fake_replica import serve_coordinator
from tests.coordinator.harness import run
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.oracle import Oracle
from tests.waiting import wait_until
from tests.worker.execution.driving import random_prompt
from tests.worker.service.replicas import Host, launch

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
QUESTION = [{"role": "user", "content": "Where does a moray eel hide by day?"}]


@pytest.fixture(scope="module")
def hosts():
    hosts = [Host() for _ in range(2)]
    yield hosts
    for host in hosts:
        host.kill()


@contextmanager
def serving(hosts, folder, **flags):
    statuses = launch(hosts, EngineSettings(model=str(folder), device="cpu", max_num_seqs=4, **flags))
    assert not any(status.error for status in statuses), statuses
    stack = AsyncExitStack()
    try:
        coordinator, address = run(stack.enter_async_context(serve_coordinator(folder, statuses[0].address)))
        url = run(stack.enter_async_context(serve_http(coordinator, "127.0.0.1", 0)))
        with moray.Client(address, timeout=120) as client:
            yield SimpleNamespace(client=client, url=url, address=address, folder=folder)
    finally:
        run(stack.aclose())


@pytest.fixture(scope="module")
def server(hosts, tmp_path_factory):
    with serving(hosts, write_checkpoint(tmp_path_factory.mktemp("tiny"), "falcon-h1")) as server:
        yield server


def http(server, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(server.url + path, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return response.read().decode()


def complete(server, prompt, **fields):
    reply = json.loads(http(server, "/v1/completions", {"prompt": prompt, "max_tokens": 3, **fields}))
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def metric(server, name):
    lines = [line for line in http(server, "/metrics").splitlines() if line.startswith(name + "{")]
    return sum(float(line.rpartition(" ")[2]) for line in lines)


@pytest.mark.parametrize("name", FAMILIES)
def test_hits_on_two_ranks_match_transformers(hosts, tmp_path, name):
    folder = write_checkpoint(tmp_path, name)
    oracle, flags = (
        Oracle(folder),
        {"tensor_parallel_size": 2, "kv_cache_tokens": 256, "cpu_cache_size": 0.02},
    )
    with serving(hosts, folder, **flags) as server:

        def ask(prompt, max_tokens=4, **fields):
            reply = server.client.generate(prompt, max_tokens=max_tokens, **GREEDY, **fields)
            best = oracle.logprobs(prompt + reply.token_ids)[len(prompt) - 1 : -1].max(-1)
            assert reply.token_ids == best.indices.tolist()
            assert reply.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)
            return reply

        prompt = random_prompt(41)
        history = prompt + ask(prompt).token_ids
        assert ask(prompt).usage.cached_tokens >= 40
        assert ask([*history, 7, 8]).usage.cached_tokens >= 44

        ask(random_prompt(250), skip_prefix_cache=True)  # Needs every page.
        assert ask([*history, 9]).usage.cached_tokens >= 44

        prompt = random_prompt(42)
        text = ask(prompt, 12, skip_prefix_cache=True).text
        stopped = ask(prompt, 100, stop=next(each for each in text[2:] + text if each.isascii()))
        assert stopped.finish_reason == "stop"
        assert ask([*prompt, *stopped.token_ids, 7, 8]).usage.cached_tokens >= 42

        prompt = random_prompt(43)
        stream = server.client.stream(prompt, max_tokens=200, **GREEDY)
        tokens = next(stream).token_ids
        stream.close()
        assert ask([*prompt, *tokens, 7, 8]).usage.cached_tokens >= 43

        with ThreadPoolExecutor(4) as threads:
            replies = list(threads.map(ask, [[*random_prompt(44), first, 7] for first in range(4)]))
        assert sum(reply.usage.cached_tokens == 44 for reply in replies) >= 2


def test_a_turn_that_replaces_the_last_header_starts_just_before_it(server):
    client = server.client
    header = client.tokenize("<|im_start|>assistant\n", add_special_tokens=False)
    first = client.generate(QUESTION, max_tokens=4)
    again = client.generate([*QUESTION, {"role": "user", "content": "And by night?"}], max_tokens=4)
    assert again.usage.cached_tokens == first.usage.prompt_tokens - len(header)


def test_salts_and_a_reset_over_http(server):
    prompt = random_prompt(50)
    assert [complete(server, prompt, cache_salt=salt)[0] for salt in "aab"] == [0, 50, 0]
    http(server, "/reset_prefix_cache", {})
    assert [complete(server, prompt, cache_salt="a")[0] for _ in range(2)] == [0, 50]


@pytest.mark.parametrize("salt", ["", "x" * 1025])
def test_a_bad_salt_is_refused(server, salt):
    with pytest.raises(moray.MorayError, match="INVALID_ARGUMENT: cache_salt"):
        server.client.generate([5], cache_salt=salt)


def test_prompt_logprobs_are_complete_when_the_prompt_is_cached(server):
    prompt = random_prompt(51)
    assert [complete(server, prompt)[0] for _ in range(2)] == [0, 51]
    _, (choice,) = complete(server, prompt, echo=True, logprobs=1, max_tokens=1)
    expected = Oracle(server.folder).logprobs(prompt)[range(50), prompt[1:]].tolist()
    assert choice["logprobs"]["token_logprobs"][1:51] == pytest.approx(expected, abs=1e-4)


def test_samples_share_their_prompt_and_metrics_count_the_hits(server):
    def counts():
        return [metric(server, f"vllm:prefix_cache_{name}_total") for name in ("queries", "hits")]

    # Metrics come by heartbeat. Only a fall to zero shows that one is newer than the reset.
    complete(server, random_prompt(53))
    wait_until(lambda: metric(server, "moray:prefix_snapshots"))
    http(server, "/reset_prefix_cache", {})
    wait_until(lambda: not metric(server, "moray:prefix_snapshots"))
    queries, hits = counts()
    cached, choices = complete(server, random_prompt(52), n=4, temperature=1, seed=1)
    assert (cached, len(choices)) == (0, 4)
    wait_until(lambda: counts() == [queries + 4 * 52, hits + 3 * 52])
    wait_until(lambda: metric(server, "moray:prefix_snapshots"))
