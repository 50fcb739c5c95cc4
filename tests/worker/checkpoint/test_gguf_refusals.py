"""A GGUF file that is damaged, or not understood, gets one line before any weight is read."""

import random
import struct

import numpy as np
import pytest

from moray_kernels import KernelOptions
from moray_worker.contract.errors import StartupError
from moray_worker.describe.metadata import open_checkpoint
from moray_worker.startup.loading import open_weights
from tests.support.gguf_files import write_gguf, write_source


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source"), "falcon-h1", num_hidden_layers=1)


def open_everything(path):
    checkpoint = open_checkpoint(path)
    checkpoint.tokenizer_definition()
    open_weights(checkpoint, 1, KernelOptions(), dummy=False)


def assert_refused(path, *words):
    with pytest.raises(StartupError) as refusal:
        open_everything(path)
    message = str(refusal.value)
    assert "\n" not in message and all(word in message for word in words), message


def overwritten(content, position, number):
    return content[:position] + struct.pack("<Q", number) + content[position + 8 :]


def with_huge_vocabulary(content):
    key = b"tokenizer.ggml.tokens"
    return overwritten(content, content.index(key) + len(key) + 8, 2**40)


def with_huge_tensor(content):
    name = b"token_embd.weight"
    return overwritten(content, content.index(name) + len(name) + 12, 2**40)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[:-40], ["cut short", "ends at byte"]),
        (lambda content: content[:500], ["cut short", "header"]),
        (lambda content: b"", ["cut short"]),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", ["LFS pointer"]),
        (lambda content: b"<!DOCTYPE html>", ["not a GGUF file"]),
        (lambda content: content[:4] + b"\0\0\0\3" + content[8:], ["little-endian"]),
        (lambda content: overwritten(content, 8, 2**60), ["header claims"]),
        (lambda content: overwritten(content, 24, 2**60), ["header claims"]),
        (with_huge_vocabulary, ["header claims"]),
        (with_huge_tensor, ["token_embd.weight", "ends at byte"]),
    ],
)
def test_a_damaged_file_is_named(tmp_path, source, damage, words):
    path = write_gguf(source, tmp_path / "model.gguf", "Q4_0")
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(path, "model.gguf", *words)


def test_another_type_is_refused_by_name(tmp_path, source):
    path = write_gguf(source, tmp_path / "m.gguf", lambda name: "TQ2_0" if "ffn_up" in name else "Q4_0")
    assert_refused(path, "blk.0.ffn_up.weight", "type TQ2_0", "Q4_K")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda w, t: w.add_float32("falcon-h1.mlp_gate_multiplier", 0.3), ["early fork"]),
        (lambda w, t: w.add_string("general.architecture", "gemma3"), ["general.architecture", "gemma3"]),
        (lambda w, t: w.add_vocab_size(2**31 - 1), ["vocab_size"]),
        (lambda w, t: w.add_expert_count(8), ["expert_count"]),
        (lambda w, t: w.add_rope_dimension_count(32), ["rope.dimension_count"]),
        (lambda w, t: w.add_string("falcon-h1.rope.scaling.type", "longrope"), ["longrope"]),
        (lambda w, t: w.add_tokenizer_pre("chameleon"), ["tokenizer.ggml.pre", "chameleon"]),
        (lambda w, t: w.add_tokenizer_model("bert"), ["tokenizer.ggml.model", "bert"]),
        (lambda w, t: w.add_feed_forward_length(512), ["ffn_gate.weight", "[768, 256]", "[512, 256]"]),
        (lambda w, t: t.pop("blk.0.ssm_d"), ["lacks", "blk.0.ssm_d"]),
        (lambda w, t: t.update(surprise=np.ones(4, np.float32)), ["unknown", "surprise"]),
    ],
)
def test_what_is_not_understood_is_named(tmp_path, source, change, words):
    assert_refused(write_gguf(source, tmp_path / "model.gguf", "Q4_0", change=change), *words)


def test_huge_numbers_of_experts_are_refused_without_planning_each(tmp_path):
    def wide_shared_expert(writer, tensors):
        writer.add_expert_shared_feed_forward_length(2**30)

    def many_layers(writer, tensors):
        writer.add_block_count(1000)
        writer.add_expert_count(4096)

    source = write_source(tmp_path / "source", "qwen-moe", num_hidden_layers=1)
    assert_refused(write_gguf(source, tmp_path / "a.gguf", change=wide_shared_expert), "shexp")
    assert_refused(write_gguf(source, tmp_path / "b.gguf", change=many_layers), "experts in all")


def test_a_split_file_needs_all_its_parts_under_their_names(tmp_path, source):
    first = write_gguf(source, tmp_path / "model.gguf", tensors_per_part=8)
    (tmp_path / "model-00002-of-00003.gguf").unlink()
    assert_refused(first, "model-00002-of-00003.gguf is missing")
    assert_refused(first.rename(tmp_path / "renamed.gguf"), "split.count 3")
    assert_refused(tmp_path, "GGUF", "name the file")
    assert_refused("absent.gguf", "no file absent.gguf")


def test_any_change_to_a_header_is_accepted_or_refused_in_one_line(tmp_path, source):
    path = write_gguf(source, tmp_path / "model.gguf", "Q4_0")
    content, choose, refusals = path.read_bytes(), random.Random(0), 0
    header_bytes = min(tensor.offset for tensor in open_checkpoint(path).gguf.tensors.values())
    with path.open("r+b", buffering=0) as file:
        for position in [*range(0, 1000, 3), *range(header_bytes - 1200, header_bytes, 4)]:
            file.seek(position)
            file.write(bytes([choose.choice([0, 1, 10, 127, 255])]))
            try:
                open_everything(path)
            except StartupError as error:
                assert "\n" not in str(error)
                refusals += 1
            file.seek(position)
            file.write(content[position : position + 1])
    assert refusals > 300
