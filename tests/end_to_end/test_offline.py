"""`moray.LLM` and `moray run-batch`, on real ranks."""

import asyncio
import json
import os
import re
import signal
import threading

import psutil
import pytest

from moray import LLM, MorayError, SamplingParams, StructuredOutputsParams
from tests.cli.running import run_moray
from tests.support.oracle import Oracle
from tests.waiting import wait_until

PROMPT = [7, 8, 9]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(folder):
    async def as_a_notebook_would():
        return LLM(model=folder, tensor_parallel_size=2, device="cpu", trust_remote_code=True)

    def surroundings():
        return dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    before, others = surroundings(), set(psutil.Process().children(recursive=True))
    with asyncio.run(as_a_notebook_would()) as llm:
        assert surroundings() == before
        processes = set(psutil.Process().children(recursive=True)) - others
        sockets = [each for process in processes for each in process.net_connections()]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
        yield llm
    wait_until(lambda: all(not each.is_running() or each.status() == "zombie" for each in processes), 15)


def test_generate_gives_vllms_shapes_and_transformers_numbers(llm, folder, check_greedy):
    params = SamplingParams(max_tokens=8, logprobs=2, prompt_logprobs=1, **GREEDY)
    by_ids, by_text = llm.generate(
        [{"prompt_token_ids": PROMPT}, "Hello"], [params, SamplingParams(**GREEDY)]
    )
    [output] = by_ids.outputs
    check_greedy(PROMPT, output.token_ids, 8)
    check_greedy(by_text.prompt_token_ids, by_text.outputs[0].token_ids, 16)
    assert (by_ids.prompt, by_text.prompt, output.finish_reason) == (None, "Hello", "length")
    tokens = PROMPT + output.token_ids
    expected = Oracle(folder).logprobs(tokens)[range(len(tokens) - 1), tokens[1:]].tolist()
    first, *scores = by_ids.prompt_logprobs + output.logprobs
    found = [each[token].logprob for each, token in zip(scores, tokens[1:], strict=True)]
    assert first is None and found == pytest.approx(expected, abs=2e-4)
    assert output.cumulative_logprob == pytest.approx(sum(expected[2:]), abs=2e-3)
    assert [each.rank for each in output.logprobs[0].values()] == [1, 2]
    [stopped] = llm.generate(PROMPT, SamplingParams(stop_token_ids=output.token_ids[:1], **GREEDY))
    assert stopped.outputs[0].stop_reason == output.token_ids[0]


def test_chat_takes_one_conversation_or_many(llm):
    params = SamplingParams(n=2, structured_outputs=StructuredOutputsParams(regex="[ab]{3}"))
    one = [{"role": "user", "content": [{"type": "text", "text": "Hi there"}]}]
    results = llm.chat(one, params) + llm.chat([one, [{"role": "user", "content": "Bye"}]], params)
    assert ["Hi there" in each.prompt for each in results] == [True, True, False]
    assert [[bool(re.fullmatch("[ab]{3}", each.text)) for each in result.outputs] for result in results] == [
        [True, True]
    ] * 3


def test_chat_takes_a_history_as_sdks_and_templates_write_it(llm):
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": {"zone": "UTC"}}}
    said = {"role": "assistant", "content": "Wait", "reasoning_content": "Hm", "refusal": None}
    history = [{"role": "user", "content": "When?"}, said | {"tool_calls": [call]}]
    [result] = llm.chat([*history, {"role": "tool", "content": "Noon", "tool_call_id": "1"}])
    assert "Wait" in result.prompt and "Noon" in result.prompt


def test_a_bad_prompt_or_an_interrupt_ends_only_its_call(llm):
    endless = SamplingParams(max_tokens=None, **GREEDY)
    with pytest.raises(MorayError, match="INVALID_ARGUMENT: prompt 1: ") as failure:
        llm.generate([PROMPT, [10**6]], endless)
    assert failure.value.outputs == [None, None]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts deaf to it.
    threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate([PROMPT] * 40, endless)  # They would hold every slot.
    assert llm.generate(PROMPT)[0].outputs[0].finish_reason and llm.generate([]) == []


def test_a_bad_setting_is_named(folder):
    with pytest.raises(MorayError, match="did you mean --max-model-len"):
        LLM(folder, max_modle_len=8)


def test_run_batch_answers_a_file_and_then_has_nothing_to_do(folder, tmp_path, check_greedy):
    body = {"model": str(folder), "prompt": PROMPT, "max_tokens": 5, "return_token_ids": True, **GREEDY}
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
    command = [
        "run-batch",
        "-i",
        tmp_path / "in",
        "-o",
        tmp_path / "out",
        "--model",
        folder,
        "--device",
        "cpu",
    ]
    assert "batch finished" in run_moray(*command).stderr
    assert "starting" not in run_moray(*command).stderr
    row = json.loads((tmp_path / "out").read_text())
    check_greedy(PROMPT, row["response"]["body"]["choices"][0]["token_ids"], 5)
