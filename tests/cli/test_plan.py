import argparse
import json
import re
import shlex

import pytest
import torch

from moray.cli import plan
from moray.cli.main import build_parser
from moray.cli.server_flags import settings_from
from moray_coordinator.settings import load_settings
from moray_kernels import KernelOptions
from moray_worker.contract.errors import StartupError
from moray_worker.describe.metadata import open_model
from moray_worker.startup import memory
from moray_worker.startup.sizing import plan_memory
from moray_worker.startup.start import start_engine
from tests.cli.running import run_moray
from tests.support.checkpoints import REAL_CONFIGS, write_checkpoint, write_tensors
from tests.support.fp4 import read_tensors
from tests.support.gguf_files import q4_k_m, write_gguf, write_source

GIB = 2**30
FALCON = REAL_CONFIGS / "falcon-h1-7b-instruct"


def report_of(model, card_bytes, **flags):
    return plan.make_report(load_settings({"model": str(model), **flags}), card_bytes)


def test_falcon_7b_on_24_gib_cards_has_the_published_sizes():
    flags = ["--gpu-memory", "24GiB", "--mamba-ssu-algorithm", "simple", "--json"]
    report = json.loads(run_moray("plan", FALCON, *flags).stdout)
    assert [entry["tensor_parallel_size"] for entry in report["plans"]] == [1, 2, 4, 8]
    one, two, *_ = report["plans"]
    assert one["weight_bytes"] == pytest.approx(15.17e9, rel=2e-3)
    assert two["weight_bytes"] == pytest.approx(15.17e9 / 2, rel=2e-2)
    spare_inputs = 44 * 3584 * 2  # the fourth place in each convolution's ring
    assert one["state_bytes_per_sequence"] == pytest.approx(139.35e6 + spare_inputs, rel=1e-3)
    assert (one["kv_bytes_per_token"], two["kv_bytes_per_token"]) == (45_056, 22_528)
    each = one["state_bytes_per_sequence"] + 8192 * 45_056
    assert 0 <= one["cache_bytes"] - one["sequences"]["8192"] * each < 2 * each
    assert "--mamba-ssu-algorithm simple --tensor-parallel-size 1" in report["command"]


@pytest.mark.parametrize(
    ("name", "gib", "size"),
    [
        ("gpt-oss-120b", 80, 1),
        ("gpt-oss-120b", 24, 4),
        ("falcon-h1-34b", 48, 2),
        ("granite-4.0-h-tiny", 12, 2),
    ],
)
def test_the_advice_is_the_fewest_cards_and_its_flags_fit(name, gib, size):
    report = report_of(REAL_CONFIGS / name, gib * GIB)
    assert report["command"] in plan.format_report(report)
    settings = settings_from(build_parser().parse_args(shlex.split(report["command"])[1:]))
    assert settings.tensor_parallel_size == size
    assert plan.make_report(settings, gib * GIB)["command"] == report["command"]


def test_steps_shrink_to_fit_a_small_card_unless_their_size_was_given():
    model, one_card = REAL_CONFIGS / "gpt-oss-20b", {"tensor_parallel_size": 1}
    assert report_of(model, 16 * GIB, **one_card)["command"]
    given = {"max_num_seqs": 512, "max_num_batched_tokens": 8192}
    [entry] = report_of(model, 16 * GIB, **one_card, **given)["plans"]
    assert "lower --max-num-seqs and --max-num-batched-tokens" in entry["refusal"]


@pytest.mark.parametrize(
    "name, gib, tokens, shortlists",
    [
        ("gpt-oss-20b", 80, 16384, True),
        ("gpt-oss-20b", 24, 8192, False),
        ("qwen3.6-35b-a3b-nvfp4", 80, 16384, False),
    ],
)
def test_only_spare_memory_goes_to_larger_steps_and_a_plain_heads_shortlist(name, gib, tokens, shortlists):
    settings = load_settings({"model": str(REAL_CONFIGS / name), "load_format": "dummy"}).for_engine()
    planned = plan_memory(open_model(settings), settings, KernelOptions(), 1, gib * GIB)
    assert (planned.wanted.step_tokens, planned.shortlists) == (tokens, shortlists)


def test_qwen_27b_in_int4_holds_32768_tokens_on_one_24_gib_card():
    flags = {"load_format": "dummy", "quantization": "gptq", "max_model_len": 32768}
    report = report_of(REAL_CONFIGS / "qwen3.8-27b", 24 * GIB, **flags)
    assert "--tensor-parallel-size 1 " in report["command"]
    one, two, *_ = report["plans"]
    assert one["working_bytes"] < GIB < 2 * GIB < two["working_bytes"]  # With room, the steps stay whole.


def test_what_cannot_fit_or_be_divided_says_why():
    report = report_of(FALCON, 80 * GIB, max_num_seqs=1024, tensor_parallel_size=1)
    assert report["command"] is None and "lower --max-num-seqs" in plan.format_report(report)
    assert "12 attention heads" in plan.format_report(report_of(FALCON, 80 * GIB, tensor_parallel_size=16))
    result = run_moray("plan", REAL_CONFIGS / "gpt-oss-120b", "--gpu-memory", "8GB", status=1)
    assert (
        "weights, GiB" in result.stdout
        and result.stderr.count("\n") == 1
        and "more than is usable" in result.stderr
    )


@pytest.mark.parametrize(
    "name", ["gpt-oss", "nemotron-h", "granite", "qwen-moe-nvfp4", "nemotron-latent", "gguf"]
)
def test_the_plan_is_what_a_server_then_holds(tmp_path, monkeypatch, name):
    monkeypatch.setattr(memory, "_available_host_bytes", lambda: GIB)
    if name == "gguf":
        model = write_gguf(write_source(tmp_path, "falcon-h1"), tmp_path / "m.gguf", q4_k_m)
    else:
        model = write_checkpoint(tmp_path, name)
    settings = load_settings({"model": str(model), "device": "cpu"})
    [entry], runner = plan.make_report(settings, None)["plans"], start_engine(settings.for_engine()).runner
    # The plan allows every FP4 matrix a scale for each row, which shows in matrices this narrow.
    assert 1 <= entry["weight_bytes"] / runner.model.weight_bytes < 1.02
    assert entry["state_bytes_per_sequence"] == sum(tensor[0].nbytes for tensor in runner.caches.slot_tensors)
    assert entry["kv_bytes_per_token"] * 16 == sum(tensor[0].nbytes for tensor in runner.caches.page_tensors)
    flags = entry["flags"]
    assert (flags["max_model_len"], flags["max_num_seqs"]) == (
        runner.limits.max_model_len,
        runner.limits.step_rows,
    )


@pytest.mark.parametrize(("gib", "cause"), [(8, "the weights need"), (40, "state for 512 sequences")])
def test_a_refusal_at_start_quotes_the_plan_before_loading(monkeypatch, gib, cause):
    monkeypatch.setattr(memory, "_available_host_bytes", lambda: gib * GIB)
    monkeypatch.setattr(torch, "Generator", lambda *_: pytest.fail("loading began"))
    settings = load_settings(
        {"model": str(FALCON), "device": "cpu", "load_format": "dummy", "max_num_seqs": 512}
    )
    [entry] = plan.make_report(settings, None)["plans"]
    quote = f"`moray plan` .* {gib}.00 GiB usable, {entry['weight_bytes'] / GIB:.2f} GiB of weights"
    with pytest.raises(StartupError, match=f"{cause}.*{quote}"):
        start_engine(settings.for_engine())


@pytest.mark.parametrize(
    ("name", "overrides", "flags", "cause"),
    [
        ("llama", {"head_dim": 96}, {}, "attention heads of .*, not 96"),
        ("llama", {"intermediate_size": 21}, {}, "multiple of 8"),
        ("llama", {"hidden_size": 20}, {}, "hidden size"),
        ("llama", {}, {"dtype": "float32"}, "bfloat16"),
        ("falcon-h1", {"mamba_d_state": 16}, {}, "state size"),
        ("granite", {"num_local_experts": 40, "num_experts_per_tok": 31}, {}, "at most 32 experts, not 33"),
    ],
)
def test_what_the_kernels_cannot_run_is_refused_only_for_a_card(tmp_path, name, overrides, flags, cause):
    model = write_checkpoint(tmp_path, name, **overrides)
    report = report_of(model, 80 * GIB, **flags)
    assert report["command"] is None and re.search(cause, report["plans"][0]["refusal"])
    assert report_of(model, None, device="cpu", **flags)["command"]


def test_weight_files_that_are_here_are_checked(tmp_path):
    model = write_checkpoint(tmp_path, "llama")
    write_tensors(model, read_tensors(model) | {"surprise": torch.ones(1)})
    assert "unknown tensor surprise" in report_of(model, 80 * GIB)["plans"][0]["refusal"]
    assert report_of(model, 80 * GIB, load_format="dummy")["command"]


def test_a_template_that_a_start_would_refuse_is_refused(tmp_path):
    with pytest.raises(StartupError, match="chat-template"):
        report_of(write_checkpoint(tmp_path, "llama"), 80 * GIB, chat_template="absent.jinja")


def test_overrides_extend_the_context_and_stay_in_the_advice(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    overrides = json.dumps({"rope_parameters": yarn})
    report = report_of(write_checkpoint(tmp_path, "llama"), 80 * GIB, hf_overrides=overrides)
    settings = settings_from(build_parser().parse_args(shlex.split(report["command"])[1:]))
    assert (settings.max_model_len, settings.for_engine().hf_overrides) == (16384, {"rope_parameters": yarn})


def test_memory_sizes():
    sizes = [plan._memory_size(text) for text in ("24GiB", "24", "80 GB", "0.5gib", "8192MiB")]
    assert sizes == [24 * GIB, 24 * GIB, 80 * 10**9, GIB // 2, 8 * GIB]
    for text in "", "0", "-1GiB", "24 lots", "nan":
        with pytest.raises(argparse.ArgumentTypeError):
            plan._memory_size(text)


def test_it_says_when_a_checkpoint_has_a_draft_head():
    for name, has_head in (
        ("nemotron-3.5-lightning-30b-a3b-nvfp4", True),
        ("nemotron-3-nano-30b-a3b-nvfp4", False),
    ):
        report = report_of(REAL_CONFIGS / name, 80 * GIB, tensor_parallel_size=1)
        assert ("MTP head" in plan.format_report(report)) == has_head


def test_drafts_are_kept_in_the_command(tmp_path):
    folder, config = (
        write_checkpoint(tmp_path, "falcon-h1"),
        '{"method": "ngram", "num_speculative_tokens": 2}',
    )
    assert config in shlex.split(report_of(folder, 24 * GIB, speculative_config=config)["command"])
