import pytest
from tokenizers import Tokenizer

from tests.end_to_end.live_server import LiveServer
from tests.support.gguf_files import dequantized_copy, q4_k_m, write_gguf, write_source
from tests.support.oracle import Oracle


def test_a_lone_file_serves_chat_on_two_ranks(tmp_path):
    source = write_source(tmp_path / "source", "falcon-h1")
    path = write_gguf(source, tmp_path / "my model.gguf", q4_k_m)
    text = "<|im_start|>user\nIs it there?<|im_end|>\n<|im_start|>assistant\n"
    prompt = Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids
    with LiveServer(path, "--device", "cpu", "--tensor-parallel-size", 2) as server:
        tokens, logprobs = Oracle(dequantized_copy(path, source, tmp_path / "plain")).greedy(prompt, 8)
        messages = [{"role": "user", "content": "Is it there?"}]
        reply = server.wait_until_serving().generate(
            messages, max_tokens=8, temperature=0, ignore_eos=True, logprobs=0
        )
    assert list(reply.token_ids) == tokens
    assert reply.logprobs == pytest.approx(logprobs, abs=1e-4)
