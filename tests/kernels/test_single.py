"""Hopper's products for a single token, against float32, and against the norm that they stand in for."""

import dataclasses

import pytest
import torch

from moray_kernels import Activation, KernelError, Normed, WeightFormat
from moray_kernels.cuda.single_plans import FOLLOWING, LEADING, Plan
from tests.kernels.inputs import (
    GPU,
    assert_close,
    column_slice,
    kernels,
    normal,
    random_experts,
    random_weights,
    reference,
)
from tests.kernels.test_products import with_a_gate

pytestmark = pytest.mark.gpu

DENSE, NVFP4, FP8 = WeightFormat.DENSE, WeightFormat.NVFP4, WeightFormat.FP8
LAYOUTS = {
    "bf16": (DENSE, {}),
    "fp8": (FP8, {}),
    "fp8_scaled": (FP8, {"block": 32}),
    "int4": (WeightFormat.INT4, {}),
    "int4_grouped": (WeightFormat.INT4, {"group": 64}),
    "int4_grouped_offset": (WeightFormat.INT4, {"group": 64, "offsets": True}),
    "int4_offset": (WeightFormat.INT4, {"offsets": True}),
    "int8": (WeightFormat.INT8, {}),
    "int8_offset": (WeightFormat.INT8, {"offsets": True}),
    "mxfp4": (WeightFormat.MXFP4, {}),
    "nvfp4": (NVFP4, {}),
}
PLANS = [Plan(1, 1, 1, 1, 1), Plan(4, 2, 2, 1, 9), Plan(1, 7, 4, 1, 7), Plan(3, 1, 9, 1, 20, LEADING)]
PLANS += [Plan(2, 3, 2, 2, 6), Plan(1, 2, 2, 4, 3), Plan(1, 7, 1, 3, 7, FOLLOWING), Plan(5, 5, 2, 1, 25)]
PLANS += [Plan(1, 1, 32, 1, 2), Plan(2, 1, 2, 1, 2, groups=2), Plan(1, 2, 3, 2, 2, groups=7)]
EXPERT_PLANS = [
    (Plan(3, 2, 2, 1, 8), Plan(1, 2, 2, 1, 10)),
    (Plan(9, 1, 1, 1, 9), Plan(2, 1, 1, 2, 7)),
    (Plan(1, 3, 5, 1, 16, LEADING, 3), Plan(2, 2, 2, 4, 8, FOLLOWING, 2)),
]


def on_hopper(**options):
    if not kernels().card.is_hopper:
        pytest.skip("only Hopper has these kernels")
    return kernels(**options)


def weights_in(layout, *shape):
    weight_format, details = LAYOUTS[layout]
    return random_weights(weight_format, *shape, bias=True, **details)


def product(operations, plan, x, matrix, activation=None, dtype=torch.bfloat16):
    width = matrix.rows // 2 if activation and activation.gated else matrix.rows
    out = torch.full((1, width + 16), torch.nan, dtype=dtype, device=GPU)
    operations.single.multiply(plan, x, [matrix], activation, [out[:, 8:-8]])
    assert out[:, :8].isnan().all() and out[:, -8:].isnan().all(), "wrote outside its columns"
    return out[:, 8:-8]


def pending_norm(width, residual=True):
    weight = torch.rand(width, device=GPU) + 0.5
    return Normed(column_slice(1, width), column_slice(1, width) if residual else None, weight, 1e-5)


def separately(backend, norm):
    residual = None if norm.residual is None else norm.residual.clone()
    return backend.add_rms_norm(norm.x, residual, norm.weight, norm.epsilon)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows, depth", [(16, 64), (200, 1472), (588, 480)])
def test_every_plan_at_awkward_shapes(layout, rows, depth):
    depth += -depth % 64 if "grouped" in layout else 0
    operations, oracle, weights = on_hopper(), reference(), weights_in(layout, rows, depth)
    matrix, x = operations.prepare(weights), column_slice(1, depth)
    assert matrix.layout.name == layout
    for activation in (None, Activation("silu_gated"), Activation("relu_squared")):
        expected = oracle.linear(x.float(), oracle.prepare(weights), activation)
        for plan in PLANS:
            actual = product(operations, plan, x, matrix, activation)
            assert_close(actual, expected, 2**-4 if activation else 2**-6)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name.startswith("int4")])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_four_bit_integers_lose_nothing_to_late_scales(layout, size):
    operations, weights, x = on_hopper(), weights_in(layout, 200, 1472), (normal(1, 1472) + 3) * size
    x[0, 100] *= 1000
    weights = dataclasses.replace(weights, bias=None)
    matrix, expected = operations.prepare(weights), x.double() @ weights.dequantize().double().T
    for plan in PLANS:
        assert_close(product(operations, plan, x, matrix, dtype=torch.float32), expected.float(), 1e-4)


@pytest.mark.parametrize("rows, width", [(8, 48), (257, 2048), (128, 2688), (512, 8192), (32, 8200)])
@pytest.mark.parametrize("residual", [True, False])
def test_a_routers_logits_and_its_norm(rows, width, residual):
    operations, weight, norm = on_hopper(), normal(rows, width), pending_norm(width, residual)
    router, (normed, total) = operations.prepare_router(weight).matrix, separately(operations, norm)
    logits = operations.single.router_logits(norm, router)
    assert_close(logits[:, :rows], (normed.double() @ weight.double().T).float(), 1e-4)
    assert torch.equal(logits, operations.single.router_logits(normed, router))
    assert torch.equal(norm.result[0], normed) and torch.equal(norm.result[1], total)


@pytest.mark.parametrize(
    "plan, cause", [(Plan(5, 5, 3, 1, 25), "shared memory"), (Plan(4, 2, 2, 1, 7), "room")]
)
def test_a_plan_that_does_not_fit_is_refused(plan, cause):
    operations = on_hopper()
    with pytest.raises(KernelError, match=cause):
        product(operations, plan, normal(1, 64), operations.prepare(weights_in("bf16", 16, 64)))


@pytest.mark.parametrize("width", [48, 2688, 5120, 8200, 16384])
@pytest.mark.parametrize("residual", [True, False])
def test_a_folded_norm_has_the_bits_of_a_separate_one(width, residual):
    operations = on_hopper()
    matrix = operations.prepare(weights_in("bf16", 40, width))
    plan = operations.single.planner(matrix).router()
    for norm in (pending_norm(width, residual) for _ in range(10)):
        normed, total = separately(operations, norm)
        assert torch.equal(product(operations, plan, norm, matrix), product(operations, plan, normed, matrix))
        assert torch.equal(norm.result[0], normed) and torch.equal(norm.result[1], total)


@pytest.mark.parametrize(
    "weight_format, rows, depth", [(FP8, 16384, 5120), (NVFP4, 10304, 2688), (DENSE, 4400, 992)]
)
def test_every_offered_plan_with_a_norm_and_a_companion(weight_format, rows, depth):
    operations, oracle, norm = on_hopper(), reference(), pending_norm(depth)
    weights = random_weights(weight_format, rows, depth), random_weights(DENSE, 88, depth)
    matrices, x = [operations.prepare(each) for each in weights], separately(operations, norm)[0]
    expected = oracle.linears(x.float(), [oracle.prepare(each) for each in weights])
    plans = operations.single.planner(matrices[0]).dense(True, 88)
    assert plans
    for plan in plans:
        out = column_slice(1, rows + 88).fill_(torch.nan)
        operations.single.multiply(plan, dataclasses.replace(norm), matrices, None, out.split(rows, dim=1))
        assert_close(out, expected, 2**-6)
    assert_close(operations.linears(norm, matrices), expected, 2**-6)


def test_a_norm_is_computed_once_however_many_products_take_it():
    operations, norm = on_hopper(), pending_norm(256)
    weights, (normed, total) = weights_in("nvfp4", 64, 256), separately(operations, norm)
    matrix, expected = (
        operations.prepare(weights),
        reference().linear(normed.float(), reference().prepare(weights)),
    )
    for count in range(3):
        out, actual_total = operations.after_norm(
            *(norm.x, norm.residual.clone(), norm.weight, norm.epsilon),
            lambda x, count=count: torch.cat(
                [expected, *(operations.linear(x, matrix) for _ in range(count))]
            ),
        )
        assert_close(out, expected.expand_as(out), 2**-6)
        assert torch.equal(actual_total, total)


@pytest.mark.parametrize(
    "weight_format, shape",
    [
        (NVFP4, (12, 6, 2, 2688, 1856)),
        (NVFP4, (256, 8, 1, 2048, 128, True)),
        (NVFP4, (512, 22, 0, 256, 208)),
        (WeightFormat.MXFP4, (32, 4, 0, 2880, 736)),
        (NVFP4, (3, 3, 0, 48, 16)),
    ],
)
def test_every_offered_plan_for_experts(weight_format, shape):
    backends = operations, oracle = on_hopper(), reference()
    layers, (experts, top_k, stacked, width) = random_experts(backends, weight_format, *shape), shape[:4]
    if experts >= 256:
        layers = with_a_gate(backends, layers, normal(experts + 1, width) / width**0.5)
    (layer, plain), planner = layers, operations.single.planner
    ups, downs = planner(layer.up).up(top_k + stacked, experts), planner(layer.down).down(top_k + stacked)
    for forced in (None, torch.randperm(experts, device=GPU)[None, :top_k].int()):
        norm, shared = pending_norm(width), None if stacked else normal(1, width)
        expected = oracle.experts(separately(operations, norm)[0].float(), plain, forced, shared=shared)
        for way in [*((up, downs[0]) for up in ups), *((ups[0], down) for down in downs)]:
            actual = operations.single_experts.run_in(
                way, dataclasses.replace(norm), layer, forced, None, shared
            )
            assert_close(actual, expected, 2**-5)
        assert_close(operations.experts(norm, layer, forced, shared=shared), expected, 2**-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_awkward_experts_with_inputs_of_their_own(layout):
    backends = operations, oracle = on_hopper(), reference()
    up, down = weights_in(layout, 39, 576, 192), weights_in(layout, 39, 200, 576)
    layer, plain = (
        dataclasses.replace(each, up=backend.prepare(up), down=backend.prepare(down))
        for backend, each in zip(backends, random_experts(backends, NVFP4, 37, 3, 2, 224, 16), strict=True)
    )
    x, inputs = normal(1, 224), column_slice(1, 192)
    expected = oracle.experts(x.float(), plain, inputs=inputs.float())
    for way in EXPERT_PLANS:
        assert_close(operations.single_experts.run_in(way, x, layer, None, inputs), expected, 2**-5)


@pytest.mark.parametrize("experts, top_k", [(20, 4), (200, 8), (512, 32)])
@pytest.mark.parametrize("levels", [1, 3, 1000])
def test_of_equal_experts_the_first_is_chosen(experts, top_k, levels):
    operations, way = on_hopper(), (Plan(2, 1, 1, 1, 16), Plan(1, 1, 1, 1, 32))
    layer = random_experts([operations], NVFP4, experts, top_k, 0, 64, 32, True)[0]
    bias, x = torch.randint(levels, (experts,)).float() / levels, normal(1, 64)
    layer = dataclasses.replace(layer, router=operations.prepare_router(torch.zeros(experts, 64), bias))
    first = bias.sort(descending=True, stable=True).indices[None, :top_k].int().to(GPU)
    run = operations.single_experts.run_in
    assert torch.equal(run(way, x, layer), run(way, x, layer, first))


def test_overlapping_layers_wait_for_their_inputs():
    operations, weight, inputs = on_hopper(), torch.ones(1024, device=GPU), normal(1, 1024)
    layer = random_experts([operations], NVFP4, 64, 6, 1, 1024, 256, True)[0]
    up, down = (operations.prepare(random_weights(NVFP4, *shape)) for shape in ((4096, 1024), (1024, 4096)))
    way = operations.single.planner(layer.up).up(7, 64)[0], operations.single.planner(layer.down).down(7)[0]
    bodies = [
        lambda x: operations.single_experts.run_in(way, x, layer),
        lambda x: operations.linear(operations.linear(x, up), down),
    ]

    def layers(between):
        x, residual = inputs.clone(), None
        for body in [*bodies, bodies[0]] * 4:
            x, residual = operations.after_norm(x, residual, weight, 1e-5, body)
            between()
        return x

    layers(lambda: None)  # Tunes.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        overlapped = layers(lambda: None)
    for _ in range(10):
        inputs.normal_()
        graph.replay()
        assert torch.equal(overlapped, layers(torch.cuda.synchronize))
