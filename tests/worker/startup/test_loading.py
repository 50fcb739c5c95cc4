"""Dummy weights, the flags that shape a load, and loaders that must not guess."""

import json
import math

import pytest
import torch
from structlog.testing import capture_logs

from moray_kernels import Batch
from moray_worker.contract.errors import StartupError
from moray_worker.layers.collectives import Group
from tests.support.checkpoints import FAMILIES, MORE_FAMILIES, real_config, write_checkpoint, write_tensors
from tests.support.fp4 import declare_quantization, read_tensors
from tests.support.oracle import Oracle
from tests.support.ranks import load_on_cpu, logprobs_on_ranks, sequence_logits

TOKENS = list(range(5, 300, 23))
EXPERT = "backbone.layers.1.mixer.experts.3.up_proj"
SHARD = "model-00002-of-00003.safetensors"


def config_only(folder, name, **overrides):
    write_checkpoint(folder, name, **overrides)
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize("name", FAMILIES)
def test_dummy_weights_are_the_same_at_any_size(tmp_path, name):
    folder = config_only(tmp_path, name)
    alone, divided = (logprobs_on_ranks(folder, size, TOKENS, load_format="dummy") for size in (1, 4))
    torch.testing.assert_close(divided, alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [*FAMILIES, *MORE_FAMILIES])
def test_dummy_logits_stay_sensible_through_52_layers(tmp_path, name):
    pattern = real_config("nemotron-3-nano-30b-a3b-nvfp4")["hybrid_override_pattern"]
    folder = config_only(tmp_path, name, num_hidden_layers=52, hybrid_override_pattern=pattern)
    logits = sequence_logits(load_on_cpu(folder, Group(), torch.bfloat16, load_format="dummy"), TOKENS)
    assert 0.5 < logits.std() < 2
    assert logits.std(dim=0).mean() > 0.1  # They still depend on the input.


def test_uniform_routing_changes_every_step_and_warns_of_real_weights(tmp_path):
    folder = write_checkpoint(tmp_path, "gpt-oss")
    with capture_logs() as logs:
        load_on_cpu(folder, Group(), routing="uniform", load_format="dummy")
        assert not logs
        model = load_on_cpu(folder, Group(), routing="uniform")
    assert [entry["log_level"] for entry in logs] == ["warning"]
    assert not torch.allclose(sequence_logits(model, TOKENS), sequence_logits(model, TOKENS), atol=0.01)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "actual"),
    [
        ("gpt-oss", "mxfp4", "modelopt", "mxfp4"),
        ("nemotron-h", "modelopt_fp4", "mxfp4", "nvfp4"),
        ("llama", None, "mxfp4", "not quantised"),
    ],
)
def test_the_quantization_flag_must_match(tmp_path, name, right, wrong, actual):
    folder = write_checkpoint(tmp_path, name)
    load_on_cpu(folder, Group(), quantization=right)
    with pytest.raises(StartupError, match=f"--quantization {wrong} .* which is {actual}"):
        load_on_cpu(folder, Group(), quantization=wrong)


def assert_refused_before_reading(folder, *words):
    with pytest.raises(StartupError) as refusal:
        load_on_cpu(folder, Group(), progress=lambda *_: pytest.fail("loading began"))
    message = str(refusal.value)
    assert "\n" not in message and all(word in message for word in words), message


@pytest.mark.parametrize("name", FAMILIES)
def test_no_tensor_can_be_left_out(tmp_path, name):
    folder = write_checkpoint(tmp_path, name, num_hidden_layers=1, hybrid_override_pattern="ME*-")
    tensors = {key: tensor.clone() for key, tensor in read_tensors(folder).items()}
    for missing in (key for key in tensors if not key.endswith("input_scale")):
        write_tensors(folder, {key: tensor for key, tensor in tensors.items() if key != missing})
        assert_refused_before_reading(folder, "lacks", missing)


@pytest.mark.parametrize(
    ("name", "tensor", "word"),
    [
        ("backbone.layers.0.mixer.surprise", torch.ones(2), "unknown"),
        ("backbone.layers.3.mixer.q_proj.weight_scale", torch.ones(2), "unknown"),
        (f"{EXPERT}.weight", torch.ones(80, 128), "U8 [80, 64]"),
        (f"{EXPERT}.weight_scale", torch.ones(80, 8, dtype=torch.uint8), "F8_E4M3"),
        ("lm_head.weight", torch.ones(324, 128), "[323, 128]"),
        ("lm_head.weight", torch.ones(323, 128).to(torch.float8_e4m3fn), "F8_E4M3"),
    ],
)
def test_an_unknown_or_misshapen_tensor_is_named(tmp_path, name, tensor, word):
    folder = write_checkpoint(tmp_path, "nemotron-h")
    write_tensors(folder, read_tensors(folder) | {name: tensor})
    assert_refused_before_reading(folder, name, word)


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda file: file.unlink(), "missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "cut short"),
        (lambda file: file.write_bytes(b""), "cut short"),
        (lambda file: file.write_bytes(b"\xff" * 64), "damaged"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
        (lambda file: file.write_bytes(next(file.parent.glob("model-00001*")).read_bytes()), "in both"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, word):
    folder = write_checkpoint(tmp_path, "gpt-oss", shards=3)
    damage(folder / SHARD)
    assert_refused_before_reading(folder, SHARD, word)


def test_the_experts_of_a_layer_must_share_a_format(tmp_path):
    folder = write_checkpoint(tmp_path, "nemotron-h")
    declare_quantization(folder, "nvfp4", ["lm_head", EXPERT])
    assert_refused_before_reading(folder, "up_proj.weight", "quantised alike")


def test_a_stored_head_is_used_even_if_the_config_ties_it(tmp_path):
    folder = write_checkpoint(tmp_path, "llama", tie_word_embeddings=False)
    expected = Oracle(folder).logprobs(TOKENS)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    torch.testing.assert_close(logprobs_on_ranks(folder, 1, TOKENS), expected, atol=1e-4, rtol=0)


def test_a_loaded_model_no_longer_needs_its_files(tmp_path):
    folder = write_checkpoint(tmp_path, "gpt-oss")
    model = load_on_cpu(folder, Group(), torch.bfloat16)
    before = sequence_logits(model, TOKENS)
    file = folder / "model.safetensors"
    with file.open("r+b") as content:
        content.write(bytes(file.stat().st_size))
    assert torch.equal(sequence_logits(model, TOKENS), before)


def test_nemotrons_step_has_no_floor(tmp_path):
    folder = write_checkpoint(tmp_path, "nemotron-h-bf16", hybrid_override_pattern="M", time_step_min=0.001)
    tensors, mixer = read_tensors(folder), "backbone.layers.0.mixer"
    tensors[f"{mixer}.in_proj.weight"] = torch.zeros_like(tensors[f"{mixer}.in_proj.weight"])
    tensors[f"{mixer}.conv1d.bias"] = torch.ones(512)
    tensors[f"{mixer}.dt_bias"] = torch.full((8,), -12.0)
    write_tensors(folder, tensors)
    model = load_on_cpu(folder, Group())
    caches = model.allocate_caches(2, 1)
    batch = Batch.from_rows([], [(1, 0, 1)], torch.zeros(2, 1, dtype=torch.int32))
    model.forward(torch.tensor([7]), batch, caches)
    # x and B are both silu(1), so the state is the step times its square.
    steps = caches.blocks[0][0]["state"][1] * (1 + math.exp(-1)) ** 2
    torch.testing.assert_close(steps, torch.full_like(steps, 6.144e-6), rtol=1e-3, atol=0)
