"""The plans that are offered for a single token keep within what an H100 has."""

import math
import random
from types import SimpleNamespace

import pytest
import torch

from moray_kernels.cuda import packing
from moray_kernels.cuda.single import SingleProducts
from moray_kernels.cuda.single_experts import SingleExperts
from moray_kernels.cuda.single_plans import FOLLOWING, LEADING, Planner
from tests.kernels.test_choices import LAYOUTS

CARD = SimpleNamespace(multiprocessors=132, shared_bytes=lambda resident=1: 228 * 1024 // resident - 1024)


def planner(layout, rows, depth, fixed_parts=None):
    return Planner(CARD, SimpleNamespace(layout=layout, rows=rows, depth=depth), fixed_parts)


def shared_bytes(plan, matrix, choices=1, static=2048):
    """A group has 2,048 bytes of codes and their scales, or 4,096 of bfloat16."""
    record, chunks = matrix.layout.record_bytes, math.ceil(matrix.depth / 64)
    group, working = record if record < 4096 else record // 2, plan.strips * plan.splits * choices
    assert 1 <= working <= plan.warps <= 32 and 1 <= working * plan.stages <= 128
    if choices == 1:
        chunks = min(chunks, plan.splits * math.ceil(chunks / plan.splits / plan.blocks))
    return static + working * (plan.stages * plan.groups * group + 64 * plan.blocks) + 128 * chunks * choices


@pytest.mark.parametrize("fixed_parts", [None, 1])
def test_every_shape_has_plans_and_all_of_them_fit(fixed_parts):
    generator = random.Random(0)
    for _ in range(2000):
        rows, depth, choices = (round(2 ** generator.uniform(0, most)) for most in (15, 11, 5))
        own = planner(generator.choice(LAYOUTS), 2 * rows, 8 * depth, fixed_parts)
        normed, ups, downs = [own.router(), *own.dense(True)], own.up(choices, 512), own.down(choices)
        assert normed[1:] and ups and (downs or choices * depth > 30_000)
        assert all(plan.blocks == 1 and 64 * plan.warps >= depth for plan in normed)
        assert all(plan.blocks == 1 and plan.warps >= 16 for plan in ups)
        needs = [shared_bytes(plan, own.matrix) for plan in normed + own.dense(False)]
        needs += [shared_bytes(plan, own.matrix, static=8192) for plan in ups]
        needs += [shared_bytes(plan, own.matrix, math.ceil(choices / plan.blocks)) for plan in downs]
        assert max(needs) <= 227 * 1024
        if fixed_parts:
            assert all(plan.splits == 1 for plan in downs)
            assert all(plan.splits == plan.blocks == 1 for plan in normed + ups + own.dense(False))


def test_a_halved_matrix_has_only_plans_of_two_chains():
    generator = random.Random(0)
    for _ in range(500):
        depth = 128 * generator.randint(2, 128)
        own = planner(generator.choice(LAYOUTS), 2 * generator.randint(65, depth // 2), depth, fixed_parts=2)
        plans = [*own.dense(True), *own.dense(False), own.router()]
        assert {(plan.splits, plan.blocks) for plan in plans} == {(2, 1)}
        assert max(shared_bytes(plan, own.matrix) for plan in plans) <= 227 * 1024


@pytest.mark.parametrize("experts", [1, 8])
def test_batch_invariant_experts_are_never_halved(experts):
    """A step of many tokens gives each one chain, and the down kernel refuses more."""
    card = SimpleNamespace(**vars(CARD), is_hopper=True, device="cpu")
    products = SimpleNamespace(
        invariant=True, contest=SimpleNamespace(choose=lambda key, tokens, ways, _: ways()[0])
    )
    stack = packing.PackedMatrix(512, 512, 0, packing._BF16, torch.empty(experts, 0), None, None)
    routing = SimpleNamespace(top_k=1, shared=0)
    layer = SimpleNamespace(up=stack, down=stack, router=stack, routed=experts, routing=routing)
    kernels = SingleExperts(card, products, SingleProducts(card, products), None)
    up, down = kernels._choose(torch.empty(1, 512), layer)
    assert (up.splits, down.splits) == (1, 1)


@pytest.mark.parametrize(
    "layout, up, down",
    [
        (packing._NVFP4, (34816, 5120), (5120, 17408)),
        (packing._FP8, (12288, 2048), (2048, 4096)),
        (packing._BF16, (24576, 3072), (3072, 12288)),
    ],
)
def test_a_leading_and_a_following_block_fit_together(layout, up, down):
    leader, follower = planner(layout, *up), planner(layout, *down)
    first, second = leader.dense(True)[0], follower.dense(False)[0]
    assert (first.role, second.role) == (LEADING, FOLLOWING)
    assert max(shared_bytes(first, leader.matrix), shared_bytes(second, follower.matrix)) <= 113 * 1024 - 256
    assert first.warps + max(second.warps, 19) <= 36


def test_halves_are_not_offered_where_a_block_would_have_too_many_warps():
    small = SimpleNamespace(multiprocessors=16, shared_bytes=CARD.shared_bytes)
    own = Planner(small, SimpleNamespace(layout=packing._NVFP4, rows=5120, depth=8192), fixed_parts=2)
    assert all(plan.warps <= 32 for plan in own.dense(False) + own.dense(True))
    assert own.dense(False)
