"""Every family against transformers."""

import json
import random

import pytest
import torch

from moray_worker.contract.settings import EngineSettings
from moray_worker.describe.metadata import open_checkpoint
from moray_worker.startup.start import start_engine
from tests.support.checkpoints import FAMILIES, MORE_FAMILIES, VARIANTS, write_checkpoint, write_tensors
from tests.support.fp4 import declare_quantization, quantize_llama, quantize_nvfp4, read_tensors
from tests.support.oracle import Oracle
from tests.support.ranks import logprobs_on_ranks, sequence_logits

TOKENS = random.Random(0).choices(range(323), k=68) + [0, 322]  # noqa: RUF005
CHUNKS = [37, 1, 1, 28, 1, 1, 1]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN_ROPE = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}


def assert_matches_oracle(folder, sizes, tokens=TOKENS, chunks=CHUNKS):
    expected = Oracle(folder).logprobs(tokens)
    for size in sizes:
        torch.testing.assert_close(
            logprobs_on_ranks(folder, size, tokens, chunks), expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("name", VARIANTS)
def test_matches_transformers_on_1_2_and_4_ranks(tmp_path, name):
    assert_matches_oracle(write_checkpoint(tmp_path, name, shards=3), (1, 2, 4))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("llama-nvfp4", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_scaling": LLAMA3_ROPE}),
        ("llama", {"rope_scaling": YARN_ROPE}),
        ("llama", {"intermediate_size": 21, "num_key_value_heads": 6}),
        ("gpt-oss", {"swiglu_limit": 2.0, "sliding_window": 5}),
        ("nemotron-h", {"moe_shared_expert_intermediate_size": 112, "norm_topk_prob": False}),
        ("nemotron-h-bf16", {"mlp_bias": True}),
        ("falcon-h1", {"mamba_rms_norm": False}),
        ("falcon-h1", {"mamba_n_groups": 2, "mlp_bias": True}),
        ("falcon-h1", {"tie_word_embeddings": True}),
        ("granite", {"num_local_experts": 0, "num_experts_per_tok": 0}),
        ("granite", {"position_embedding_type": "rope", "shared_intermediate_size": 112}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("qwen", {"tie_word_embeddings": True, "linear_key_head_dim": 32, "linear_num_key_heads": 6}),
        ("qwen-next", {"linear_value_head_dim": 48, "linear_num_value_heads": 4, "rope_scaling": YARN_ROPE}),
        ("qwen-moe", {"shared_expert_intermediate_size": 320, "linear_num_key_heads": 1}),
    ],
    ids=str,
)
def test_config_variations_match_transformers(tmp_path, name, overrides):
    assert_matches_oracle(write_checkpoint(tmp_path, name, **overrides), (1, 3))


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_mamba_groups_within_and_across_ranks(tmp_path, groups):
    folder = write_checkpoint(tmp_path, "nemotron-h", hybrid_override_pattern="MM", n_groups=groups)
    assert_matches_oracle(folder, (1, 2, 4, 8))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("nemotron-h", {"hybrid_override_pattern": "E", "moe_intermediate_size": 1856}),
        ("gpt-oss", {"num_hidden_layers": 1, "intermediate_size": 2880}),
    ],
    ids=["1856 in NVFP4", "2880 in MXFP4"],
)
def test_real_expert_widths_divide_on_block_edges(tmp_path, name, overrides):
    folder = write_checkpoint(tmp_path, name, moe_shared_expert_intermediate_size=3712, **overrides)
    assert_matches_oracle(folder, (2, 4, 8), TOKENS[:5], None)


def test_a_block_whose_matrices_differ_in_format(tmp_path):
    folder = write_checkpoint(tmp_path, "falcon-h1")
    tensors = {}
    for name, tensor in read_tensors(folder).items():
        quantized = name.endswith(("k_proj.weight", "in_proj.weight", "out_proj.weight"))
        tensors |= quantize_nvfp4(name, tensor) if quantized else {name: tensor}
    write_tensors(folder, tensors)
    declare_quantization(folder, "nvfp4", ["lm_head", "*.feed_forward", "*.q_proj", "*.v_proj", "*.o_proj"])
    assert_matches_oracle(folder, (1, 2))


@pytest.mark.parametrize("method", ["mxfp4", "nvfp4"])
def test_a_quantised_llama_stays_near_its_original(tmp_path, method):
    original = write_checkpoint(tmp_path / "original", "llama")
    quantized = quantize_llama(original, tmp_path / method, method)
    assert_matches_oracle(quantized, (1,))
    before, after = Oracle(original).logits(TOKENS), Oracle(quantized).logits(TOKENS)
    assert 0.01 < (after - before).norm() / before.norm() < 0.5


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("name", [*FAMILIES, *MORE_FAMILIES, "qwen", "qwen-next", "nemotron-latent"])
def test_a_checkpoint_saved_again_by_transformers(tmp_path, name, original_format):
    oracle = Oracle(write_checkpoint(tmp_path / "published", name))
    oracle.model.save_pretrained(tmp_path / "saved", save_original_format=original_format)
    actual = logprobs_on_ranks(tmp_path / "saved", 1, TOKENS)
    torch.testing.assert_close(actual, oracle.logprobs(TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "renames"),
    [
        ("qwen", {"language_model.": "language_model." * 3, "model.visual.": "model.language_model.visual."}),
        ("nemotron-h", {".embeddings.": ".embedding."}),
    ],
)
def test_names_as_earlier_releases_of_transformers_saved_them(tmp_path, name, renames):
    folder = write_checkpoint(tmp_path, name)
    expected, tensors = logprobs_on_ranks(folder, 1, TOKENS), read_tensors(folder)
    for old, new in renames.items():
        tensors = {key.replace(old, new): tensor.clone() for key, tensor in tensors.items()}
    write_tensors(folder, tensors)
    assert torch.equal(logprobs_on_ranks(folder, 1, TOKENS), expected)


def test_nemotron_h_4bs_spelling_of_the_head_size(tmp_path):
    folder = write_checkpoint(tmp_path, "nemotron-h-bf16", hybrid_override_pattern="*")
    expected = Oracle(folder).logprobs(TOKENS)
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace('"head_dim', '"attention_head_dim')
    )
    torch.testing.assert_close(logprobs_on_ranks(folder, 1, TOKENS), expected, atol=1e-4, rtol=0)


CARD_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
CARD_ROPE = CARD_YARN | {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}


@pytest.mark.parametrize(
    ("name", "saved", "overrides", "positions"),
    [
        ("qwen", {"rope_parameters": CARD_ROPE}, {"text_config": {"rope_parameters": CARD_ROPE}}, 16384),
        ("qwen", {"rope_parameters": CARD_ROPE}, {"rope_scaling": CARD_YARN}, 16384),
        ("qwen-next", {"rope_scaling": CARD_YARN}, {"rope_parameters": CARD_YARN}, 16384),
        (
            "qwen",
            {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
            {"rope_theta": 50.0},
            4096,
        ),
    ],
)
def test_overrides_give_the_model_that_was_saved_so(tmp_path, name, saved, overrides, positions):
    expected = Oracle(write_checkpoint(tmp_path / "saved", name, **saved)).logprobs(TOKENS)
    folder = write_checkpoint(tmp_path / "published", name)
    engine = start_engine(
        EngineSettings(model=str(folder), device="cpu", max_num_seqs=1, hf_overrides=overrides)
    )
    assert engine.runner.limits.max_model_len == positions
    torch.testing.assert_close(
        sequence_logits(engine.runner.model, TOKENS).log_softmax(-1), expected, atol=1e-4, rtol=0
    )


def test_rope_base_is_read_in_both_spellings(tmp_path):
    tokens = random.Random(1).choices(range(323), k=300)
    folder = write_checkpoint(tmp_path, "llama", rope_theta=500000)
    expected = Oracle(folder).logprobs(tokens)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_theta"]

    def error_with(**fields):
        (folder / "config.json").write_text(json.dumps(config | fields))
        return (logprobs_on_ranks(folder, 1, tokens) - expected).abs().max()

    assert error_with(rope_theta=500000) < 1e-4
    assert error_with(rope_parameters={"rope_type": "default", "rope_theta": 500000}) < 1e-4
    assert error_with(rope_theta=10000) > 0.1


@pytest.mark.parametrize("size", [1, 2])
def test_smollm2_gives_transformers_greedy_tokens(size):
    folder = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    prompt = [504, 3575, 282, 4649, 314]
    tokens, logprobs = Oracle(folder).greedy(prompt, 8)
    actual = logprobs_on_ranks(folder, size, prompt + tokens[:-1], [5] + [1] * 7)[4:].max(-1)
    assert actual.indices.tolist() == tokens
    assert actual.values.tolist() == pytest.approx(logprobs, abs=1e-4)
