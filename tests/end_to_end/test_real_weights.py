"""Client, gRPC, coordinator, Ray and ranks together, on real weights in float32."""

import ipaddress
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import moray
from moray_worker.describe.metadata import open_checkpoint
from tests.coordinator.harness import SMOLLM2
from tests.end_to_end.live_server import LiveServer

QUESTIONS = ["What is the capital of France?", "Name three fish that live on coral reefs, and say why."]
NEW_TOKENS = 24


def chat(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def expected():
    """transformers' greedy tokens, text and logprobs for each question."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = open_checkpoint(SMOLLM2).folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    replies = []
    for question in QUESTIONS:
        inputs = tokenizer.apply_chat_template(
            chat(question), add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=NEW_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        logprobs = [logits[0].log_softmax(-1).max().item() for logits in output.logits]
        replies.append((tokens, tokenizer.decode(tokens, skip_special_tokens=True), logprobs))
    return replies


@pytest.fixture(scope="module", params=[1, 2], ids=["tp1", "tp2"])
def server(request):
    # Named by its folder, the model gives the server no reason to connect to anything.
    with LiveServer(
        open_checkpoint(SMOLLM2).folder, "--device", "cpu", "--tensor-parallel-size", request.param
    ) as live:
        assert live.wait_until_serving().model_info().tensor_parallel_size == request.param
        yield live


def test_greedy_replies_are_transformers(server, expected):
    def ask(question):
        return server.client.generate(chat(question), temperature=0, max_tokens=NEW_TOKENS, logprobs=0)

    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(ask, QUESTIONS))
    for reply, (tokens, text, logprobs) in zip(replies, expected, strict=True):
        assert (reply.token_ids, reply.text) == (tokens, text)
        assert reply.logprobs == pytest.approx(logprobs, abs=1e-4)


def test_bad_input_and_a_cancel_leave_a_running_stream_unchanged(server, expected):
    running = server.client.stream(chat(QUESTIONS[1]), temperature=0, max_tokens=NEW_TOKENS)
    tokens = next(running).token_ids
    for prompt in ([-1], [49152], [], [7] * 8192):
        with pytest.raises(moray.MorayError, match="INVALID_ARGUMENT: prompt"):
            server.client.generate(prompt)
    abandoned = server.client.stream("Once", max_tokens=4000, ignore_eos=True)
    next(abandoned)
    abandoned.close()
    assert tokens + [token for chunk in running for token in chunk.token_ids] == expected[1][0]


def test_a_seed_repeats_a_sampled_reply(server):
    def sample(seed):
        return server.client.generate("Once", temperature=1.5, max_tokens=6, seed=seed).token_ids

    assert sample(1) == sample(1) != sample(2)


def test_every_socket_is_on_loopback(server):
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    connections = [connection for process in processes for connection in process.net_connections("inet")]
    assert sum(connection.status == psutil.CONN_LISTEN for connection in connections) > 3
    for connection in connections:
        for end in filter(None, (connection.laddr, connection.raddr)):
            address = ipaddress.ip_address(end.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, connection


def test_every_log_line_is_json(server):
    events = [json.loads(line) for line in server.log().splitlines()]
    assert any("rank" in event for event in events)


def test_the_source_unpickles_nothing():
    root = Path(__file__).parents[2]
    for folder in ("moray", "coordinator", "worker", "kernels"):
        for path in (root / folder).rglob("*.py"):
            for word in ("pickle", "torch.load(", "_object_list(", "gather_object("):
                assert word not in path.read_text(), path
