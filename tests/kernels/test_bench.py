"""`moray bench kernels`, with the reference operations and a made-up clock in place of a GPU."""

import json

import pytest
import torch

from moray.bench.kernels import MODELS, OPS, attention, dense, floors, moe, scan, shapes, ssu
from moray.bench.kernels.cell import Cell
from moray.bench.kernels.checks import MismatchError, check
from moray.bench.kernels.peers import attempt
from moray.bench.kernels.report import Report
from moray.bench.kernels.rig import Rig
from moray.bench.kernels.run import choose_parts, run, run_parts
from moray.bench.kernels.targets import TARGETS, summarize
from moray.cli.main import build_parser
from moray_kernels import MambaShape, ReferenceOperations, WeightFormat
from moray_worker.contract.errors import StartupError
from tests.kernels.inputs import CPU

H200 = floors.Ceilings(4.37e12, 782e12)
GPT_OSS_EXPERT, NEMOTRON_EXPERT = 3 * 2880 * 2880, 2 * 2688 * 1856


@pytest.mark.parametrize(
    ("work", "microseconds"),
    [
        (floors.products(WeightFormat.MXFP4, GPT_OSS_EXPERT, 4, 4), 12),
        (floors.products(WeightFormat.MXFP4, GPT_OSS_EXPERT, 128, 512 * 4), 387),
        (floors.products(WeightFormat.MXFP4, GPT_OSS_EXPERT, 32, 8192 * 4), 2085),
        (floors.products(WeightFormat.NVFP4, NEMOTRON_EXPERT, 128, 512 * 6), 164),
        (floors.products(WeightFormat.NVFP4, NEMOTRON_EXPERT, 128, 8192 * 6), 1254),
        (floors.update(shapes.NEMOTRON_MAMBA, torch.float16, 512), 246),
        (floors.update(shapes.NEMOTRON_MAMBA, torch.float16, 512, steps_a_write=8), 138),
        (floors.update(shapes.FALCON_MAMBA, torch.float32, 512), 737),
        (floors.scan(shapes.NEMOTRON_MAMBA, 8, 1024), 46),
        (floors.scan(shapes.FALCON_MAMBA, 1, 8192), 26),
        (floors.attention(shapes.NEMOTRON_ATTENTION, torch.float8_e4m3fn, 128, 2048), 31),
        (floors.attention(shapes.GPT_OSS_ATTENTION, torch.bfloat16, 128, 2048), 123),
    ],
)
def test_floors_are_those_worked_out_for_an_h200(work, microseconds):
    assert round(H200.floor_us(work)) == microseconds


def cell(op, sizes, peers, **variants):
    return Cell(
        op=op, model="m", sizes=sizes, moray_us=10, floor_us=1, error=0, peers=peers, variants=variants
    )


def summaries(cells):
    return {summary.target.name: summary for summary in summarize(cells)}


@pytest.mark.parametrize(
    ("peer_times", "verdict"),
    [
        ([12, 40] * 3, "met"),
        ([12, 30] * 3, "missed"),  # though the arithmetic mean is over 2
        ([40] * 5, "incomplete"),
        ([40] * 5 + ["refused: no"], "incomplete"),
        (["not installed"] * 6, "no peer"),
    ],
)
def test_a_target_is_met_only_by_the_geometric_mean_of_all_its_cells(peer_times, verdict):
    assert summaries(cell("scan", {}, {"peer": time}) for time in peer_times)["scan"].verdict == verdict


def test_one_slow_cell_misses_a_target_that_the_mean_meets():
    cells = [cell("moe", {}, {"marlin": 30, "humming": time}, portable=20) for time in [9] + [50] * 17]
    experts, portable = summaries(cells).values()
    assert (experts.verdict, min(experts.ratios)) == ("missed", 0.9)
    assert experts.mean == pytest.approx((0.9 * 3**17) ** (1 / 18))
    assert (portable.verdict, portable.ratios) == ("met", [1.5] * 18)


def test_deferred_is_held_to_each_kind_of_peer_apart():
    peers = {"flashinfer-simple": 30, "flashinfer-horizontal": 25, "checkpointing-8": 9}
    found = summaries([cell("ssu-deferred", {"state": "float16", "batch": 512}, peers)] * 2)
    assert found["deferred, float16, batch 512"].ratios == [2.5, 2.5]
    assert found["deferred, batch 512, against checkpointing"].verdict == "missed"


def test_targets_count_the_cells_of_a_whole_run():
    updates = [{"state": s, "batch": n} for _ in shapes.MAMBA_SHAPES for s in ssu.STATES for n in ssu.BATCHES]
    sizes = {
        "moe": [{"tokens": n} for _ in moe.FORMATS for n in moe.TOKENS],
        "dense": [{"tokens": n} for _ in dense.SHAPES["nemotron"] for n in dense.TOKENS],
        "ssu": updates,
        "ssu-deferred": updates,
        "scan": [{} for _ in shapes.MAMBA_SHAPES for _ in scan.SIZES],
        "attention": [{"kv": kv, "batch": n} for cases in attention.CASES.values() for kv, n, _ in cases],
    }
    for target in TARGETS:
        assert sum(map(target.covers, sizes[target.op])) == target.cells, target.name


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        (ModuleNotFoundError("no", name="humming"), "not installed"),
        (ModuleNotFoundError("No module named 'einops'", name="einops"), "refused: No module named 'einops'"),
        (RuntimeError("bad ratio\nand a trace"), "refused: bad ratio"),
        (AssertionError(), "refused: AssertionError"),
        (MismatchError("it differs"), "wrong: it differs"),
    ],
)
def test_a_peer_that_fails_gives_its_reason_in_place_of_a_time(error, shown):
    def measure():
        raise error

    assert attempt(measure) == shown


@pytest.mark.parametrize("wrong", [1.2, torch.nan, torch.inf])
def test_one_wrong_element_is_a_mismatch(wrong):
    actual = torch.ones(4, 64)
    actual[3, 63] = wrong
    with pytest.raises(MismatchError, match="y differs from the reference"):
        check("y", actual, torch.ones(4, 64))


@pytest.fixture
def bench(monkeypatch):
    """Runs small Nemotron cases on a backend. Every graph takes 40 µs, and only cuBLAS is a peer."""
    monkeypatch.setitem(dense.SHAPES, "nemotron", ((48, 64),))
    monkeypatch.setitem(
        shapes.MAMBA_SHAPES, "nemotron", MambaShape(heads=2, head_size=16, groups=1, state_size=16)
    )
    monkeypatch.setattr(dense, "TOKENS", (3,))
    monkeypatch.setattr(ssu, "BATCHES", (5,))
    monkeypatch.setattr(scan, "SIZES", ((2, 8),))
    for module in (ssu, scan):
        monkeypatch.setattr(module, "attempt", lambda *_: "not installed")

    def run_on(backend, ops, as_json=True):
        rig = Rig(CPU, floors.Ceilings(1e9, 1e12), lambda *_, **__: 40.0, backend)
        run_parts(rig, choose_parts(ops, ["nemotron"]), Report("Some card", rig.ceilings, as_json))

    return run_on


def test_json_is_one_cell_a_line_and_nothing_else(bench, capsys):
    bench(ReferenceOperations, ["dense", "ssu", "ssu-deferred", "scan"])
    out, prose = capsys.readouterr()
    lines = [json.loads(line) for line in out.splitlines()]
    names = ("op", "model", "case", "moray_us", "peer_us", "floor_us")
    assert [tuple(line[name] for name in names) for line in lines] == [
        ("dense", "nemotron", "matrix=48x64 tokens=3", 2.0, 2.0, 1.73),
        ("ssu", "nemotron", "state=float32 batch=5", 40.0, None, 20.48),
        ("ssu-deferred", "nemotron", "state=float32 batch=5", 40.0, None, pytest.approx(11.5, abs=1)),
        ("ssu", "nemotron", "state=float16 batch=5", 40.0, None, 10.24),
        ("ssu-deferred", "nemotron", "state=float16 batch=5", 40.0, None, pytest.approx(5.8, abs=0.5)),
        ("scan", "nemotron", "sequences=2 length=8", 40.0, None, 11.26),
    ]
    assert set(lines[1]["variants_us"]) == {"simple", "vertical", "horizontal", "auto"}
    assert lines[-1]["peers_absent"] == {"vllm-triton": "not installed"}
    assert "Some card" in prose and "no peer" in prose


def test_the_table_shows_absent_peers_and_then_the_targets(bench, capsys):
    bench(ReferenceOperations, ["dense", "scan"], as_json=False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "dense nemotron matrix=48x64 tokens=3 2.0 2.0 1.7 1.00 cublas 2.0" in lines
    assert "scan nemotron sequences=2 length=8 40.0 - 11.3 - vllm-triton not installed" in lines
    assert "dense, up to 16 tokens 1 of 4 1.00 1.00 least 2.00 missed" in lines


class WrongLastRow(ReferenceOperations):
    def linear(self, x, matrix, activation=None, out=None):
        y = super().linear(x, matrix, activation, out)
        y[-1] *= 2
        return y


class NeverWritesState(ReferenceOperations):
    def ssm(self, xbc, dt, layer, cache, batch):
        return super().ssm(xbc, dt, layer, {"state": cache["state"].clone()}, batch)


@pytest.mark.parametrize(
    ("backend", "failure", "timed"),
    [
        (WrongLastRow, "dense on nemotron: the 48x64 product at 3 tokens differs", {"ssu-deferred", "scan"}),
        (
            NeverWritesState,
            "ssu on nemotron: `deferred` .* differs.*; scan on nemotron: the state",
            {"dense"},
        ),
    ],
)
def test_a_wrong_kernel_is_not_timed_and_fails_the_command(bench, capsys, backend, failure, timed):
    with pytest.raises(StartupError, match=failure):
        bench(backend, ["dense", "ssu-deferred", "scan"])
    assert {json.loads(line)["op"] for line in capsys.readouterr().out.splitlines()} == timed


def test_it_refuses_to_run_without_a_gpu_or_a_case(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StartupError, match="no GPU"):
        run(OPS, MODELS, as_json=False)
    with pytest.raises(StartupError, match="no case of moe for falcon"):
        run(["moe"], ["falcon"], as_json=False)


def test_kernels_is_a_command_and_any_other_word_a_model(capsys):
    parse = build_parser().parse_args
    arguments = parse(["bench", "kernels", "--ops", "scan,moe", "--json"])
    assert (arguments.command, arguments.ops, arguments.models) == ("bench kernels", ["scan", "moe"], MODELS)
    assert parse(["bench", "./kernels"]).command == "bench"
    with pytest.raises(SystemExit):
        parse(["bench", "kernels", "--models", "llama"])
    assert "'llama' is not one of gpt-oss-20b" in capsys.readouterr().err
