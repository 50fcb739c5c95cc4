"""GGUF files against transformers on the weights that the `gguf` package dequantises."""

import json
import random

import gguf
import numpy as np
import pytest
import torch

from moray_kernels import WeightFormat
from moray_worker.contract.errors import StartupError
from moray_worker.describe.metadata import open_checkpoint
from moray_worker.layers.collectives import Group
from moray_worker.layers.mixer import MixerShard
from moray_worker.startup.loading import plan_ranks
from tests.support.checkpoints import REAL_CONFIGS
from tests.support.gguf_files import dequantized_copy, q4_k_m, write_gguf, write_source
from tests.support.oracle import Oracle
from tests.support.ranks import load_on_cpu, logprobs_on_ranks, sequence_logits

TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
TOKENS = [0, *random.Random(0).choices(range(323), k=38), 322]
CHUNKS = [30, 1, 1, 7, 1]


def every_type(name):
    """Even an MLP's gate and up differ."""
    return random.Random(name).choice(TYPES)


def assert_close(path, expected, sizes=(1, 2), tokens=TOKENS, chunks=CHUNKS):
    for size in sizes:
        torch.testing.assert_close(logprobs_on_ranks(path, size, tokens, chunks), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("types", [*TYPES, q4_k_m, every_type])
@pytest.mark.parametrize("name", ["llama", "falcon-h1"])
def test_matches_transformers_on_the_dequantised_weights(tmp_path, name, types):
    source = write_source(tmp_path / "source", name)
    path = write_gguf(source, tmp_path / "model.gguf", types)
    expected = Oracle(dequantized_copy(path, source, tmp_path / "plain")).logprobs(TOKENS)
    assert_close(path, expected, (1, 2, 4) if callable(types) else (1, 2))


def with_a_drafting_layer(writer, tensors):
    writer.add_block_count(4)
    writer.add_nextn_predict_layers(1)
    tensors["blk.3.attn_norm.weight"] = tensors["blk.3.nextn.enorm.weight"] = np.ones(256, np.float32)


def wide_shared_expert(name):
    return "Q8_0" if "shexp" in name else q4_k_m(name)


@pytest.mark.parametrize(
    ("name", "types"), [("qwen", every_type), ("qwen-moe", q4_k_m), ("qwen-moe", wide_shared_expert)]
)
def test_qwen_matches_transformers_on_the_dequantised_weights(tmp_path, name, types):
    source = write_source(tmp_path / "source", name)
    path = write_gguf(source, tmp_path / "model.gguf", types, change=with_a_drafting_layer)
    assert_close(path, Oracle(dequantized_copy(path, source, tmp_path / "plain")).logprobs(TOKENS), (1, 2, 4))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("qwen-moe", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("falcon-h1", {"mamba_n_groups": 2}),
        ("falcon-h1", {"mamba_rms_norm": False}),
    ],
    ids=str,
)
def test_an_unquantised_split_file_is_the_model_that_it_was_made_from(tmp_path, name, overrides):
    source = write_source(tmp_path / "source", name, **overrides)
    write_gguf(source, tmp_path / "a model.gguf", tensors_per_part=9)
    assert_close(max(tmp_path.glob("*.gguf")), Oracle(source).logprobs(TOKENS))


def add_llama3_divisors(writer, tensors):
    turns = 500000 ** -np.arange(0, 1, 2 / 64) * 128 / (2 * np.pi)
    kept = ((turns - 1) / (4 - 1)).clip(0, 1)
    tensors["rope_freqs.weight"] = (1 / (kept + (1 - kept) / 8)).astype(np.float32)


def scaling_keys(kind):
    def change(writer, tensors):
        writer.add_rope_scaling_type(kind)
        writer.add_rope_scaling_factor(8)
        writer.add_rope_scaling_orig_ctx_len(128)

    return change


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("default", scaling_keys(gguf.RopeScalingType.NONE)),
        ("linear", scaling_keys(gguf.RopeScalingType.LINEAR)),
        ("yarn", scaling_keys(gguf.RopeScalingType.YARN)),
        ("llama3", add_llama3_divisors),
    ],
)
def test_rope_base_and_scaling_come_from_the_file(tmp_path, kind, change):
    scaling = {"rope_type": kind, "factor": 8.0, "original_max_position_embeddings": 128}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    source = write_source(tmp_path / "source", "llama", rope_theta=500000, rope_scaling=scaling)
    tokens = random.Random(1).choices(range(323), k=300)
    path = write_gguf(source, tmp_path / "model.gguf", change=change)
    assert_close(path, Oracle(source).logprobs(tokens), (1,), tokens, None)


def test_four_bit_types_stay_four_bit_beside_wider_ones(tmp_path):
    path = write_gguf(write_source(tmp_path / "source", "falcon-h1"), tmp_path / "model.gguf", q4_k_m)
    mixer = plan_ranks(open_checkpoint(path), 1)[0].blocks[0].body
    four, eight = WeightFormat.INT4, WeightFormat.INT8
    assert [join.storage.format for join in (*mixer.inputs, *mixer.outputs)] == [four, eight, four, four]


def test_falcon_7b_in_q4_0_needs_under_5_gb_and_four_products_a_layer():
    checkpoint = open_checkpoint(REAL_CONFIGS / "falcon-h1-7b-instruct", weights=False)
    [shard] = plan_ranks(checkpoint.under_flags("dummy", "q4_0"), 1)
    assert 4.37e9 < shard.weight_bytes(torch.bfloat16) < 4.6e9  # The published file has 4.37 GB.
    mixers = [block.body for block in shard.blocks if isinstance(block.body, MixerShard)]
    assert {(len(mixer.inputs), len(mixer.outputs)) for mixer in mixers} == {(1, 1)}
    assert shard.vocabulary.head.cuts[0].encoding.type_name == "Q6_K"


@pytest.mark.parametrize("flag", ["q4_0", "q4_k", "q8_0", "fp8"])
def test_dummy_weights_take_the_format_asked_for_and_stay_sensible(tmp_path, flag):
    folder = write_source(tmp_path, "falcon-h1")
    with pytest.raises(StartupError, match="or add --load-format dummy"):
        load_on_cpu(folder, Group(), quantization=flag)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 12}))
    flags = {"load_format": "dummy", "quantization": flag}
    logits = sequence_logits(load_on_cpu(folder, Group(), **flags), TOKENS)
    assert 0.5 < logits.std() < 2 and logits.std(dim=0).mean() > 0.3
    divided = logprobs_on_ranks(folder, 2, TOKENS, **flags)
    torch.testing.assert_close(divided, logits.log_softmax(-1), atol=1e-4, rtol=0)


def test_flags_must_agree_with_the_file(tmp_path):
    source = write_source(tmp_path / "source", "llama")
    checkpoint = open_checkpoint(write_gguf(source, tmp_path / "model.gguf", "Q4_0"))
    assert checkpoint.under_flags("gguf", "gguf") == checkpoint.under_flags("dummy", "q4_0") == checkpoint
    for flags in ("safetensors", None), ("auto", "q8_0"), ("dummy", "fp8"):
        with pytest.raises(StartupError, match="does not match"):
            checkpoint.under_flags(*flags)
    with pytest.raises(StartupError, match="does not match"):
        open_checkpoint(source).under_flags("gguf", None)
