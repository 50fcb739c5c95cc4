"""What is decided without a GPU: which combinations are refused, and which tiles are tried."""

import os
import random
from types import SimpleNamespace

import pytest
import torch
import tvm_ffi

from moray_kernels import KernelError, KernelOptions, MambaShape
from moray_kernels.cuda import build, packing, tiles
from moray_kernels.cuda.mamba import MambaKernels, every_step_updates
from moray_kernels.cuda.recurrence import CacheUses
from moray_kernels.cuda.updates import Update
from tests.kernels.inputs import FALCON_MAMBA, NEMOTRON_MAMBA


def algorithms(shape, has_copy_engine=True, **options):
    return {
        update.algorithm for update in every_step_updates(shape, KernelOptions(**options), has_copy_engine)
    }


def test_auto_defers_or_else_considers_every_algorithm_that_can_run():
    assert KernelOptions().defers and not algorithms(FALCON_MAMBA)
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


@pytest.mark.parametrize(
    ("rows", "longer_takes", "run_rows"),
    [(32, 136.4, 256), (512, 139, 256), (32, 145, 128), (16, 136.4, 128)],
)
def test_from_32_rows_a_near_tie_goes_to_the_longer_run(rows, longer_takes, run_rows):
    times = {Update("deferred", 64, 2): 136.0, Update("deferred", 128, 2, 256): longer_takes}
    tuner = SimpleNamespace(times=lambda *_: {repr(way): time for way, time in times.items()})
    kernels = MambaKernels(SimpleNamespace(device="cpu"), tuner, KernelOptions(), CacheUses())
    kernels.ways = lambda shape, width: list(times)
    assert kernels.choose(NEMOTRON_MAMBA)[1, rows].run_rows == run_rows


HOPPER, A100, RTX_4090 = (True, 228), (False, 164), (False, 100)
LAYOUTS = [layout for layout in vars(packing).values() if isinstance(layout, packing.Layout)]


@pytest.fixture(scope="module")
def card_like():
    """Only the file that does the kernels' arithmetic is compiled, and it runs on the CPU."""
    try:
        build.compiler_for("sm_80")
    except KernelError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    sizes = tvm_ffi.load_module(str(build.build(build.SOURCES / "products" / "sizes.cu", "sm_80")))

    def make(is_hopper, shared_kib):
        card = SimpleNamespace(is_hopper=is_hopper, multiprocessors=132, l2_bytes=50 << 20)
        card.shared_bytes = lambda resident=1: shared_kib * 1024 // resident - 1024
        card.run = lambda name, *arguments: getattr(sizes, name)(*arguments)
        return card

    return make


def test_a_dense_tile_is_sized_for_the_splits_that_a_short_depth_leaves(card_like):
    # 7 chunks leave 7 splits, whose inbox is 12 strips and not 7: 12,288 + 3 * 21,504 + 1,024 > 76,800.
    tile, card = tiles.Dense(16, 2, 8, 3), card_like(*HOPPER)
    assert not tile.fits(card, SimpleNamespace(depth=448, experts=1, layout=packing._FP8_SCALED))
    assert tile.fits(card, SimpleNamespace(depth=512, experts=1, layout=packing._FP8_SCALED))


def test_a_tiled_product_needs_room_for_two_stages(card_like):
    # A chunk is 128 tokens * 128 + 8,192 a panel: 40,960 for three panels, and 49,152 for four.
    card, matrix = card_like(*RTX_4090), SimpleNamespace(layout=packing._BF16)
    assert tiles.Tiled(128, 3).fits(card, matrix)
    assert not tiles.Tiled(128, 4).fits(card, matrix)  # 2 * 49,152 + 5,120 is over 101,376
    assert not tiles.Tiled(128, 1, resident=2).fits(card, matrix)  # 2 * 24,576 + 5,120 is over 50,176


def demands(method, record_bytes):
    """What one multiprocessor must hold at the least: bytes of operands, and float32 sums in registers."""
    if isinstance(method, tiles.Direct):
        warps = method.strips * method.splits
        return warps * record_bytes, warps * 16 * method.tokens  # four chunks of a strip for each warp
    is_dense = isinstance(method, tiles.Dense)
    at_once = min(method.panels, 2 if method.panels > 3 else 3) if is_dense else method.panels
    chunks = 3 if is_dense else 2
    operands = chunks * (method.tokens * 64 * 2 + at_once * record_bytes)
    return method.resident * operands, method.resident * at_once * 64 * method.tokens


@pytest.mark.parametrize("is_hopper, shared_kib", [HOPPER, A100, RTX_4090])
def test_every_product_has_ways_to_run_that_the_card_can_hold(card_like, is_hopper, shared_kib):
    card, generator, kinds = card_like(is_hopper, shared_kib), random.Random(0), set()
    for _ in range(400):
        rows, depth, outputs = (max(1, round(2 ** generator.uniform(0, most))) for most in (16, 11, 14))
        layout, experts = generator.choice(LAYOUTS), generator.choice([1, 1, 37])
        routed = experts > 1 or generator.random() < 0.2
        plain = object() if layout.name == "bf16" and not routed and generator.random() < 0.7 else None
        matrix = SimpleNamespace(rows=2 * rows, depth=8 * depth, experts=experts, layout=layout, plain=plain)
        matrix.nbytes = 32 * rows * depth
        methods = tiles.candidates(card, matrix, outputs, routed=routed)
        assert methods and len(set(methods)) == len(methods)
        kinds |= {type(method) for method in methods}
        for method in methods:
            if isinstance(method, tiles.Cublas):
                assert plain
                continue
            if isinstance(method, tiles.Spread):
                assert is_hopper and not routed and outputs <= method.tokens < max(2 * outputs, 9)
                continue
            if isinstance(method, tiles.Large):
                assert is_hopper and not routed and outputs >= 236
                continue
            assert not (routed and isinstance(method, tiles.Dense))
            shared_bytes, sums = demands(method, layout.record_bytes)
            assert shared_bytes < shared_kib * 1024 and sums < 65_536, (method, layout)
    assert kinds - {tiles.Large} == {
        tiles.Direct,
        tiles.Tiled,
        tiles.Cublas,
        *([tiles.Dense, tiles.Spread] if is_hopper else []),
    }


def test_the_fixed_order_of_a_matrix_does_not_depend_on_the_step(card_like):
    card, generator, seen = card_like(*HOPPER), random.Random(0), set()
    for _ in range(60):
        rows, depth = (round(2 ** generator.uniform(2, most)) for most in (14, 11))
        matrix = SimpleNamespace(rows=2 * rows, depth=8 * depth, experts=1, layout=generator.choice(LAYOUTS))
        sizes = (1, 100, 700, 8192)
        offered = [tiles.fixed_order_candidates(card, matrix, tokens) for tokens in sizes]
        (chains,) = {getattr(method, "splits", 1) for methods in offered for method in methods}
        assert all(offered) and chains == tiles.fixed_parts(card, matrix)
        seen.add(chains)
    assert seen == {1, 2}
