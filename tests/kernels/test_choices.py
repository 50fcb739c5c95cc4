"""What is decided without a GPU: which combinations are refused, and what keys the build cache."""

import random
import shutil
from types import SimpleNamespace

import pytest
import torch

from moray_kernels import KernelError, KernelOptions, MambaShape
from moray_kernels.cuda import build, packing, tiles
from moray_kernels.cuda.mamba import updates_for
from tests.kernels.inputs import FALCON_MAMBA, NEMOTRON_MAMBA


def algorithms(shape, is_hopper=True, **options):
    return {update.algorithm for update in updates_for(shape, KernelOptions(**options), is_hopper)}


def test_auto_considers_every_algorithm_that_can_run():
    assert algorithms(FALCON_MAMBA) == {"simple", "vertical", "horizontal", "deferred"}
    assert algorithms(NEMOTRON_MAMBA, mamba_backend="flashinfer") == {"simple", "vertical", "horizontal"}
    assert algorithms(FALCON_MAMBA, mamba_backend="flashinfer") == {"simple", "vertical"}
    assert algorithms(NEMOTRON_MAMBA, False, mamba_backend="flashinfer") == {"simple"}
    assert algorithms(FALCON_MAMBA, ssu_algorithm="horizontal") == {"horizontal"}


@pytest.mark.parametrize(
    "shape, options, remedy",
    [
        (FALCON_MAMBA, {"mamba_backend": "flashinfer", "ssu_algorithm": "horizontal"}, "not 24.*simple"),
        (FALCON_MAMBA, {"mamba_backend": "flashinfer", "ssu_algorithm": "deferred"}, "--mamba-backend moray"),
        (FALCON_MAMBA, {"stochastic_rounding": True}, "--mamba-ssm-cache-dtype float16"),
        (
            FALCON_MAMBA,
            {"mamba_backend": "flashinfer", "stochastic_rounding": True, "state_dtype": torch.bfloat16},
            "float16",
        ),
        (MambaShape(heads=4, head_size=64, groups=1, state_size=16), {}, "64, 128 or 256.*--device cpu"),
    ],
)
def test_a_combination_that_cannot_work_names_one_that_can(shape, options, remedy):
    with pytest.raises(KernelError, match=remedy):
        algorithms(shape, **options)


def card_like(is_hopper):
    card = SimpleNamespace(is_hopper=is_hopper, multiprocessors=132, l2_bytes=50 << 20)
    card.shared_bytes = lambda resident=1: (228 if is_hopper else 100) * 1024 // resident - 1024
    return card


def test_a_dense_tile_is_sized_for_the_splits_that_a_short_depth_leaves():
    # 7 chunks leave 7 splits, whose inbox is 12 strips and not 7: 12,288 + 3 * 21,504 + 1,024 > 76,800.
    tile, card = tiles.Dense(16, 2, 8, 3), card_like(is_hopper=True)
    assert not tile.fits(card, SimpleNamespace(depth=448, experts=1, layout=packing._FP8))
    assert tile.fits(card, SimpleNamespace(depth=512, experts=1, layout=packing._FP8))


@pytest.mark.parametrize("is_hopper", [True, False])
def test_every_product_has_ways_to_run_and_all_of_them_fit(is_hopper):
    card = card_like(is_hopper)
    layouts = [layout for layout in vars(packing).values() if isinstance(layout, packing.Layout)]
    generator = random.Random(0)
    for _ in range(400):
        rows, depth, outputs = (max(1, round(2 ** generator.uniform(0, most))) for most in (16, 11, 14))
        layout, experts = generator.choice(layouts), generator.choice([1, 1, 37])
        routed = experts > 1 or generator.random() < 0.2
        plain = object() if layout.name == "bf16" and not routed and generator.random() < 0.7 else None
        matrix = SimpleNamespace(rows=2 * rows, depth=8 * depth, experts=experts, layout=layout, plain=plain)
        matrix.nbytes = 32 * rows * depth
        methods = tiles.candidates(card, matrix, outputs, routed=routed)
        assert not (routed and any(isinstance(method, tiles.Dense) for method in methods))
        assert methods and len(set(methods)) == len(methods)
        assert all(plain if isinstance(m, tiles.Cublas) else m.fits(card, matrix) for m in methods)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cache_key_covers_headers_and_the_target(tmp_path):
    sources = shutil.copytree(build.SOURCES, tmp_path / "sources")
    scan, norms = sources / "mamba" / "scan.cu", sources / "norms.cu"
    before = [build.library_path(source, "sm_80") for source in (scan, norms)]
    assert before[0] == build.library_path(build.SOURCES / "mamba" / "scan.cu", "sm_80")
    assert before[0].name != build.library_path(scan, "sm_90a").name
    with (sources / "mamba" / "state.cuh").open("a") as header:
        header.write("\n")
    assert build.library_path(scan, "sm_80") != before[0]
    assert build.library_path(norms, "sm_80") == before[1]


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(KernelError, match="install the CUDA toolkit"):
        build.build_all("sm_80")
