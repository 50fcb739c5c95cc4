"""Whole models on the kernels, through the engine."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from moray_kernels import KernelOptions
from moray_kernels.cuda.operations import CudaOperations
from moray_kernels.cuda.shortlist import Shortlist
from moray_worker.contract.request import Request
from moray_worker.contract.sampling import Sampling
from moray_worker.contract.settings import EngineSettings
from moray_worker.describe.metadata import open_checkpoint
from moray_worker.layers.collectives import Group
from moray_worker.startup.loading import load_model
from moray_worker.startup.start import start_engine
from tests.gpu.forcing import LIMITS, ForcedKernels, Judge, positions_told, random_texts
from tests.kernels.inputs import CPU, GPU
from tests.support.checkpoints import A_FEW_LAYERS, REAL_CONFIGS, VARIANTS, write_checkpoint, write_few_layers
from tests.support.fp4 import quantize_llama
from tests.worker.execution.driving import forced_logits, generate, random_prompt

pytestmark = pytest.mark.gpu

OPTIONS = {
    "default": {},
    "portable": {"portable": True},
    "narrow": {
        "fp8_kv_cache": True,
        "state_dtype": torch.float16,
        "stochastic_rounding": True,
        "philox_rounds": 5,
        "ssu_algorithm": "deferred",
    },
}


def assert_kernels_match(folder, prompts, outputs, *, exact_device, load_format="auto", **options):
    judge = Judge(folder, prompts, outputs, exact_device=exact_device, load_format=load_format, **options)
    for eager in (True, False):
        settings = EngineSettings(model=str(folder), load_format=load_format, enforce_eager=eager, **LIMITS)
        with positions_told():
            engine = start_engine(settings, ForcedKernels(KernelOptions(**options), GPU))
            assert bool(engine.runner.model_pass.graphs) != eager
            judge.assert_matches(torch.cat(forced_logits(engine, prompts, outputs)))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_checkpoints_match_the_cpu_path(tmp_path, name, options):
    assert_kernels_match(write_checkpoint(tmp_path, name), *random_texts(323), exact_device=CPU, **options)


@pytest.mark.parametrize("name", ["gpt-oss", "nemotron-h", "qwen-moe"])
def test_what_tuning_leaves_in_the_slots_reaches_no_request(tmp_path, monkeypatch, name):
    monkeypatch.setattr("moray_worker.startup.start._LEAST_BYTES_WORTH_TUNING", 0)
    assert_kernels_match(write_checkpoint(tmp_path, name), *random_texts(323), exact_device=CPU)


def test_tuning_keeps_within_a_context_shorter_than_the_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr("moray_worker.startup.start._LEAST_BYTES_WORTH_TUNING", 0)
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    folder = str(write_checkpoint(tmp_path, "nemotron-h"))
    engine = start_engine(
        EngineSettings(model=folder, speculative_config=drafts, **LIMITS | {"max_model_len": 3})
    )
    assert len(generate(engine, [Request(0, [5], 2)])[0].tokens) == 2


def test_a_shortlisted_head_draws_the_whole_heads_tokens(tmp_path):
    folder = str(write_few_layers(tmp_path, "gpt-oss-20b"))
    settings = EngineSettings(model=folder, load_format="dummy", enable_prefix_caching=False, **LIMITS)
    if torch.cuda.mem_get_info()[1] < 40e9:
        pytest.skip("the card has no memory to spare")
    engine = start_engine(settings)
    assert isinstance(engine.runner.model.vocabulary.greedy_head(1, is_greedy=True), Shortlist)
    shortlisted, whole = (
        [generate(engine, [Request(0, random_prompt(n), 3, sampling)])[0].tokens for n in range(1, 21)]
        for sampling in (Sampling(), Sampling(logprobs=0))
    )
    assert shortlisted == whole and len({tokens[0] for tokens in whole}) > 3


@pytest.mark.parametrize("method", [None, "mxfp4", "nvfp4"])
def test_smollm2_matches_the_cpu_path(tmp_path, method):
    from tokenizers import Tokenizer

    folder = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    text = "The moray eel hides in a crevice by day, and hunts fish and octopus along the reef at night. " * 2
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    if method:
        quantize_llama(folder, folder := tmp_path / method, method)
    prompts, outputs = [tokens[:3], tokens[:30]], [tokens[3:12], tokens[30:38]]
    assert_kernels_match(folder, prompts, outputs, exact_device=CPU)


@pytest.mark.parametrize("name", A_FEW_LAYERS)
def test_real_widths_match_float32(tmp_path, name):
    texts = random_texts(open_checkpoint(write_few_layers(tmp_path, name), weights=False).spec.vocab_size)
    assert_kernels_match(tmp_path, *texts, exact_device=GPU, load_format="dummy")


def bytes_of_loading(name):
    checkpoint = open_checkpoint(REAL_CONFIGS / name, weights=False)
    model = load_model(checkpoint, CudaOperations(KernelOptions(), GPU), Group(), load_format="dummy")
    torch.cuda.empty_cache()
    return model.weight_bytes, torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()


@pytest.mark.parametrize(
    "name, bytes_on_disk",
    [
        ("gpt-oss-20b", 13_761_264_768),
        ("gpt-oss-120b", 65_248_815_744),
        ("nemotron-3-nano-30b-a3b-nvfp4", 19_339_781_632),
        ("falcon-h1-7b-instruct", 15_171_309_760),
    ],
)
@pytest.mark.whole_gpu
def test_weights_take_little_more_than_on_disk(name, bytes_on_disk):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 1.15 * bytes_on_disk:
        pytest.skip("the card is too small")
    # In this process, the figure would depend on what earlier tests have loaded.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        counted, held, peak = (
            each / bytes_on_disk for each in process.submit(bytes_of_loading, name).result()
        )
    print(f"{name}: holds {held:.3f} and peaks at {peak:.3f} times its size on disk")
    assert counted <= held <= 1.1 and peak <= 1.3


@pytest.mark.whole_gpu
def test_gpt_oss_120b_generates():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 75e9:
        pytest.skip("the card is too small")
    folder = str(REAL_CONFIGS / "gpt-oss-120b")
    engine = start_engine(
        EngineSettings(model=folder, load_format="dummy", max_num_seqs=2, kv_cache_tokens=4096)
    )
    replies = generate(engine, [Request(i, random_prompt(300 + i, 201088), 32) for i in range(2)])
    # Logits that are not finite would end a request early.
    assert [len(reply.tokens) for reply in replies] == [32, 32]
