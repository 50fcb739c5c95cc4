"""Each exporter's layout and config, against transformers on the dequantised weights."""

import json
import random
from functools import partial

import pytest
import torch

from moray_worker.contract.errors import StartupError
from moray_worker.describe.metadata import open_checkpoint
from moray_worker.startup.loading import plan_ranks
from tests.support import formats
from tests.support.checkpoints import write_checkpoint
from tests.support.fp4 import read_tensors
from tests.support.oracle import Oracle
from tests.support.ranks import logprobs_on_ranks

TOKENS = random.Random(0).choices(range(323), k=20)
LAYER = "model.language_model.layers"


def separate_experts(folder):
    return write_checkpoint(folder, "qwen-moe", stacked_experts=False)


def is_tiny(module):
    return module.endswith(("in_proj_a", "in_proj_b", "in_proj_ba"))


def assert_served(folder, writer_of, config, flag):
    expected = Oracle(formats.quantize(folder, writer_of, config)).logprobs(TOKENS)
    for size in 1, 2, 4:
        actual = logprobs_on_ranks(folder, size, TOKENS, [18, 1, 1], quantization=flag)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    # Without the files, as for a model that is not downloaded yet, the config must say the same.
    [shard] = plan_ranks(open_checkpoint(folder), 1)
    assert {name for read in shard.reads() for name in read.names} <= set(read_tensors(folder))


@pytest.mark.parametrize("name", ["qwen", "qwen-next"])
def test_block_fp8(tmp_path, name):
    write = partial(formats.fp8, tile=(128, 128), suffix="weight_scale_inv")
    # The router's name begins that of an MLP's gate, and this spelling lacks `language_model`.
    plain = [f"model.layers.{i}.{part}" for i in range(3) for part in ("mlp.gate", "linear_attn.in_proj_ba")]
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    config["modules_to_not_convert"] = [*plain, "in_proj_a", "linear_attn.in_proj_b"]
    folder = write_checkpoint(tmp_path / "m", name)
    assert_served(
        folder, lambda module: None if is_tiny(module) or module == "lm_head" else write, config, "fp8"
    )


@pytest.mark.parametrize("name", ["qwen-moe", "nemotron-h-bf16"])
def test_modelopt_mixed_precision_with_an_nvfp4_head(tmp_path, name):
    latent = {"moe_latent_size": 64} if name != "qwen-moe" else {}
    folder, layers = write_checkpoint(tmp_path / "m", name, stacked_experts=False, **latent), {}

    def writer_of(module):
        if is_tiny(module) or "k_proj" in module:
            return None
        narrow = "expert" in module or module == "lm_head"
        # Qwen's maps name all of a layer's experts at once, and Nemotron's each matrix.
        key = module.rsplit(".", 2)[0] if ".mlp.experts." in module else module
        layers[key] = {"quant_algo": "W4A16_NVFP4", "group_size": 16} if narrow else {"quant_algo": "FP8"}
        return formats.modelopt_nvfp4 if narrow else formats.fp8

    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert_served(folder, writer_of, config, "modelopt")


def test_modelopts_early_config(tmp_path):
    config = {"quant_algo": "FP8", "kv_cache_scheme": "FP8", "ignore": ["model.layers.lm_head"]}
    folder = write_checkpoint(tmp_path / "m", "nemotron-h-bf16", hybrid_override_pattern="M-*")
    assert_served(folder, lambda module: None if module == "lm_head" else formats.fp8, config, "fp8")


def test_compressed_tensors_with_nvfp4_and_fp8(tmp_path):
    def writer_of(module):
        if is_tiny(module):
            return None
        if ".mlp." in module and ".2." not in module:
            return formats.compressed_nvfp4
        return lambda module, weight: formats.fp8(module, weight, (1, weight.shape[1]))

    narrow = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    wide = {"type": "float", "num_bits": 8, "strategy": "channel"}
    groups = {
        "group_0": {"targets": ["Linear"], "weights": wide, "format": "float-quantized"},
        "group_1": {"targets": [r"re:.*[01]\.mlp\."], "weights": narrow, "format": "nvfp4-pack-quantized"},
    }
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    config["ignore"] = [f"{LAYER}.0.linear_attn", "re:.*in_proj_[ab]$"]
    assert_served(write_checkpoint(tmp_path / "m", "qwen"), writer_of, config, "compressed-tensors")


@pytest.mark.parametrize(("bits", "group", "symmetric"), [(4, 128, True), (4, 32, False), (8, -1, False)])
def test_compressed_tensors_integers(tmp_path, bits, group, symmetric):
    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric, "group_size": group}
    weights |= {"strategy": "group" if group > 0 else "channel", "actorder": "weight"}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    config["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    write = partial(
        formats.integers, packing="compressed-tensors", bits=bits, group=group, symmetric=symmetric
    )
    folder = write_checkpoint(tmp_path / "m", "qwen", intermediate_size=384)
    assert_served(folder, lambda module: None if module == "lm_head" else write, config, "compressed-tensors")


@pytest.mark.parametrize(("packing", "symmetric"), [("gptq", True), ("gptq", False), ("gptq_v2", False)])
def test_gptq(tmp_path, packing, symmetric):
    def writer_of(module):
        if "attn" in module or module == "lm_head":
            return None
        return partial(
            formats.integers, packing=packing, bits=8 if "shared" in module else 4, symmetric=symmetric
        )

    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": symmetric, "desc_act": False}
    config |= {"checkpoint_format": packing, "dynamic": {"-:.*attn.*": {}, "+:.*shared_expert": {"bits": 8}}}
    assert_served(separate_experts(tmp_path / "m"), writer_of, config, "gptq_marlin")


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
write_awq = partial(formats.integers, packing="awq", symmetric=False)


def test_awq(tmp_path):
    def writer_of(module):
        return None if ".0." in module.partition("experts")[0] or module == "lm_head" else write_awq

    config = AWQ | {"modules_to_not_convert": ["visual", "model.layers.0."]}
    assert_served(separate_experts(tmp_path / "m"), writer_of, config, "awq")


def test_a_matrix_that_was_left_plain_without_a_word_is_read_as_plain(tmp_path):
    folder = write_checkpoint(tmp_path / "m", "qwen-moe")
    plain = formats.quantize(folder, lambda module: write_awq if "self_attn" in module else None, AWQ)
    actual = logprobs_on_ranks(folder, 2, TOKENS)
    torch.testing.assert_close(actual, Oracle(plain).logprobs(TOKENS), atol=1e-4, rtol=0)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def test_zero_points_that_contradict_the_config_are_refused(tmp_path):
    folder = write_checkpoint(tmp_path / "m", "llama")
    formats.quantize(folder, lambda _: partial(formats.integers, packing="gptq", symmetric=False), GPTQ)
    with pytest.raises(StartupError, match="says sym"):
        logprobs_on_ranks(folder, 1, TOKENS)


@pytest.mark.parametrize(
    ("quantization", "word"),
    [
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"bits": 3}, "bits"),
        (GPTQ | {"group_size": 16}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "regular expressions"),
        (AWQ | {"version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT4_AWQ"}}},
            "INT4_AWQ",
        ),
    ],
)
def test_what_is_not_understood_is_named(tmp_path, quantization, word):
    path = write_checkpoint(tmp_path, "llama") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))
    with pytest.raises(StartupError, match=word):
        open_checkpoint(tmp_path)
