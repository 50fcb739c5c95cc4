"""Moray gives llama.cpp's token ids exactly."""

import json
import random

import gguf
import pytest
from tokenizers import SentencePieceBPETokenizer

from moray_coordinator.model import load_served_model
from moray_worker.describe.metadata import open_checkpoint
from moray_worker.verification.text import TEXT
from tests.support.gguf_files import write_gguf, write_source
from tests.support.texts import AWKWARD_TEXTS
from tests.support.tokenizer import chat_ids

from . import programs


def shuffled_texts(count):
    choose, everything = random.Random(0), "".join(AWKWARD_TEXTS)
    for _ in range(count):
        starts = (choose.randrange(len(everything)) for _ in range(8))
        yield "".join(everything[start : start + choose.randint(1, 14)] for start in starts)


def served(path):
    return load_served_model("m", open_checkpoint(path))


def assert_same_ids(path):
    tokenizer = served(path).tokenizer
    with programs.server(path) as post:
        for text in [*AWKWARD_TEXTS, TEXT, *shuffled_texts(300)]:
            expected = post("tokenize", {"content": text, "add_special": True})["tokens"]
            assert tokenizer.encode(text, add_special_tokens=True) == expected, repr(text)


@pytest.mark.parametrize("name", ["smollm2", "falcon-h1"])
def test_a_quantised_file_gives_the_same_ids_and_prompt(models, name):
    path = programs.quantize(models[name], "Q4_0")
    assert_same_ids(path)
    model, text = served(path), "\n".join(AWKWARD_TEXTS)
    assert model.tokenizer.encode(text, add_special_tokens=True) == programs.tokenize(path, text)
    messages = [{"role": "user", "content": AWKWARD_TEXTS[1]}]
    with programs.server(path) as post:
        prompt = post("apply-template", {"messages": messages})["prompt"]
        expected = post("tokenize", {"content": prompt, "add_special": True})["tokens"]
    assert chat_ids(model.template, messages) == expected


@pytest.mark.parametrize("splitting", ["llama-bpe", "smaug-bpe", "gpt-2", "starcoder", "tekken", "qwen35"])
def test_the_other_ways_of_splitting(models, tmp_path, splitting):
    def change(writer, tensors):
        writer.add_tokenizer_pre(splitting)

    assert_same_ids(write_gguf(models["falcon-h1 source"], tmp_path / "m.gguf", "F16", change=change))


def test_a_sentencepiece_vocabulary(tmp_path):
    trainee = SentencePieceBPETokenizer()
    trainee.train_from_iterator(
        [TEXT, *AWKWARD_TEXTS[:3]], vocab_size=700, special_tokens=[], show_progress=False
    )
    learnt = sorted((vocabulary := json.loads(trainee.to_str())["model"]["vocab"]), key=vocabulary.get)
    groups = {
        gguf.TokenType.UNKNOWN: ["<unk>"],
        gguf.TokenType.CONTROL: ["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        gguf.TokenType.BYTE: [f"<0x{byte:02X}>" for byte in range(256)],
        gguf.TokenType.NORMAL: [*learnt, *("▁" * run for run in (2, 4, 3, 8, 5))],
    }
    tokens = [token for group in groups.values() for token in group]

    def change(writer, tensors):
        del writer.kv_data[0]["tokenizer.ggml.merges"], writer.kv_data[0]["tokenizer.ggml.pre"]
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([int(kind) for kind, group in groups.items() for _ in group])
        writer.add_token_scores([-float(index) for index in range(len(tokens))])

    source = write_source(tmp_path / "source", "llama", vocab_size=len(tokens))
    assert_same_ids(write_gguf(source, tmp_path / "m.gguf", change=change))
