"""Launches every kernel at small, awkward shapes, for compute-sanitizer. `--portable` takes the sm_80 path.

Nothing is timed or captured, so each tensor can have an allocation of its own, and any overrun is seen.
"""

import itertools
import sys
from dataclasses import replace
from unittest.mock import patch

import torch

from moray_kernels import (
    Activation,
    Attention,
    AttentionShape,
    Batch,
    GatedNorm,
    HeadNorms,
    MambaShape,
    Normed,
    Rope,
    WeightFormat,
)
from moray_kernels.cuda.attention import Splits
from moray_kernels.cuda.exchange import PeerExchange, inbox_shape
from moray_kernels.cuda.single_plans import Plan
from moray_kernels.cuda.tiles import Dense, Direct, Large, Rounded, Spread, Tiled
from tests.kernels import inputs, test_deferred, test_drafting, test_single
from tests.kernels.inputs import GPU, kernels, normal, tokens_in, with_empty_rows
from tests.kernels.test_mamba import batch_of
from tests.kernels.test_products import forced, with_a_gate

FORMATS = [(weight_format, {}) for weight_format in WeightFormat]
FORMATS += [(WeightFormat.INT4, {"offsets": True}), (WeightFormat.INT8, {"offsets": True})]
FORMATS += [(WeightFormat.FP8, {"block": 32})]


def products(portable):
    operations = kernels(portable=portable)
    methods = [
        Direct(8, 2, 2),
        Direct(16, 1, 3),
        Direct(32, 1, 1),
        Tiled(16, 1, 2),
        Tiled(128, 1),
        Tiled(32, 2),
        Dense(16, 1, 3, 6),
        Dense(96, 2),
    ]
    for weight_format, details in FORMATS:
        # Deep enough for every ring to wrap round.
        matrix = operations.prepare(inputs.random_weights(weight_format, 80, 1696, bias=True, **details))
        for method in (method for method in methods if method.fits(operations.card, matrix)):
            with forced(operations, method):
                operations.linear(
                    normal(77 if method == Tiled(128, 1) else 9, 1696), matrix, Activation("silu_gated")
                )
        if not portable:  # rounds, with and without a loan of registers, that leave a warpgroup idle
            matrix = operations.prepare(inputs.random_weights(weight_format, 430, 288, **details))
            for method in (Dense(112, 7), Dense(144, 5)):
                with forced(operations, method):
                    operations.linear(normal(131, 288), matrix)
    for details in ({}, {"offsets": True}):
        matrix = operations.prepare(inputs.random_weights(WeightFormat.INT4, 80, 1664, group=128, **details))
        for method in (Direct(8, 2, 2), Tiled(32, 2)):
            with forced(operations, method):
                operations.linear(normal(9, 1664), matrix)
    for details in () if portable else ({}, {"block": 32, "group": 128}):  # more tiles than pairs of blocks
        matrix = operations.prepare(inputs.random_weights(WeightFormat.FP8, 9008, 640, **details))
        for method, activation in (
            (Rounded(128, 1), None),
            (Rounded(256, 2), Activation("silu_gated")),
            (Large(), None),
        ):
            with forced(operations, method):
                operations.linear(normal(270, 640), matrix, activation)
    # Many blocks to a tile, and at most three.
    for rows, depth in () if portable else ((80, 1696), (18000, 288)):
        matrix = operations.prepare(inputs.random_weights(WeightFormat.NVFP4, rows, depth))
        for tokens in (5, 30, 100):
            with forced(operations, Spread(1 << tokens.bit_length())):
                operations.linear(normal(tokens, depth), matrix)
    if not portable:
        pair = [matrix, operations.prepare(inputs.random_weights(WeightFormat.DENSE, 24, 288))]
        outs = [normal(9, each.rows) for each in pair]
        operations.companions.multiply(Dense(16, 2), Dense(16, 1, 2), normal(9, 288), pair, outs)
    # Launched alone, since cuBLAS, which comes before it in a model, faults under racecheck.
    operations.card.run("activate", 2, 0.0, 0.0, normal(9, 80), normal(9, 40))
    for weight_format in (WeightFormat.DENSE, WeightFormat.MXFP4, WeightFormat.NVFP4):
        layer = inputs.random_experts([operations], weight_format, 5, 2, 1, 224, 160)[0]
        for method in (Direct(8, 1, 2), Tiled(16, 2)):
            with forced(operations, method):
                operations.experts(normal(19, 224), layer)
    layers = inputs.random_experts([operations], WeightFormat.NVFP4, 512, 22, 1, 64, 32)
    with forced(operations, Tiled(16, 1)):
        layer = with_a_gate([operations], layers, normal(513, 64))[0]
        operations.experts(normal(9, 64), layer, shared=normal(9, 64))
    if not portable:  # where cuBLAS would compute the logits
        layer = inputs.random_experts([operations], WeightFormat.NVFP4, 40, 2, 1, 528, 16)[0]
        operations.experts(normal(131, 528), layer)


def single(portable):
    if portable or not kernels().card.is_hopper:
        return
    for layout in test_single.LAYOUTS:
        operations, weights_in = kernels(), test_single.weights_in
        matrix = operations.prepare(weights_in(layout, 88, 1472))
        for plan in test_single.PLANS:
            operations.single.multiply(plan, normal(1, 1472), [matrix], None, [normal(1, 88)])
        pair = [matrix, operations.prepare(inputs.random_weights(WeightFormat.DENSE, 24, 1472))]
        for plan in (Plan(2, 2, 4, 1, 4), Plan(3, 2, 2, 1, 6)):  # with two octets to a thread, and one
            norm = Normed(normal(1, 1472), normal(1, 1472), torch.rand(1472, device=GPU), 1e-5)
            operations.single.multiply(plan, norm, pair, None, [normal(1, 88), normal(1, 24)])
        layer = inputs.random_experts([operations], WeightFormat.NVFP4, 5, 3, 2, 192, 16)[0]
        up, down = (operations.prepare(weights_in(layout, 7, *each)) for each in ((576, 192), (200, 576)))
        layer = replace(layer, up=up, down=down)
        for way in test_single.EXPERT_PLANS:
            operations.single_experts.run_in(way, normal(1, 192), layer, shared=normal(1, 200))
        operations.single_experts.run_in(way, Normed(normal(1, 192), None, norm.weight[:192], 1e-5), layer)
        kernels(batch_invariant=True).single_experts.run_in(
            test_single.EXPERT_PLANS[1], normal(1, 192), layer
        )


def recurrence(portable, shape, **options):
    operations = kernels(portable=portable, **options)
    is_mamba, width = isinstance(shape, MambaShape), 1 + operations.options.drafts
    layer = (inputs.random_mamba if is_mamba else inputs.random_delta_net)(shape)
    norm = GatedNorm(torch.rand(shape.width if is_mamba else shape.head_size, device=GPU), 1e-5)
    cache = inputs.poisoned_cache(shape, operations, 16)
    ways = inputs.recurrent_kernels(operations, shape).ways(shape, width)
    steps = [(ways[0], batch_of(prefill=[(1, 0, 323), (15, 0, 2)]))]
    steps += [(ways[0], batch_of(prefill=[(slot, 0, 1) for slot in range(2, 15)]))]
    position = 2
    for way in ways:  # Every other step writes.
        for _ in range(2):
            steps += [(way, replace(batch_of([(15, position), (0, 0)]), width=width))]
            position += max(4, width)
    steps += [(ways[-1], with_empty_rows(batch_of([(1, 323)], [(15, position, 3)]), 2, 3))]
    for way, batch in steps:
        tokens, columns = tokens_in(batch) + 2, sum(shape.projection)
        projected, out = normal(tokens, columns + -columns % 8)[:, :columns], normal(tokens, shape.width)
        with inputs.forced_update(operations, shape, way):
            (operations.mamba if is_mamba else operations.delta_net)(
                projected, layer, norm, cache, batch, out
            )


def recurrences(portable, shapes, algorithms):
    settings = [{"ssu_algorithm": name} for name in algorithms] + [{"drafts": each} for each in (0, 2, 15)]
    for shape, state, options in itertools.product(shapes, test_deferred.STATES.values(), settings):
        recurrence(portable, shape, **state, **options)


def mamba(portable):
    shapes = [shape for name, shape in test_deferred.SHAPES.items() if name.startswith(("awkward", "mamba"))]
    recurrences(portable, shapes, ("simple", "vertical", "horizontal"))


def delta_net(portable):
    recurrences(portable, [test_deferred.SHAPES["delta-net"]], ["simple"])


def attention(portable):
    table = inputs.shuffled_page_table(2, 2208)
    splits = [Splits(4, 1, 3, 3)]
    if not portable:
        splits += [Splits(4, 2, 2, 2), Splits(8, 16, 1, 1), Splits(4, 1, 1, 1, 2), Splits(4, 2, 1, 1, 4)]
    for fp8 in (False, True):
        operations = kernels(portable=portable, fp8_kv_cache=fp8, drafts=5)
        for head_size, window, gated in (
            (64, None, False),
            (64, 21, False),
            (64, 21, True),
            (128, None, False),
            (256, None, True),
        ):
            shape = AttentionShape(heads=6, kv_heads=2, head_size=head_size, scale=0.1, window=window)
            rope = Rope(torch.rand(24 if gated else head_size // 2, device=GPU))
            norms = HeadNorms(*(torch.rand(head_size, device=GPU) for _ in "qk"), 1e-6) if gated else None
            layer = Attention(shape, rope, torch.rand(6, device=GPU), norms)
            cache = inputs.poisoned_cache(shape, operations, 3 if window else int(table.max()) + 1)
            for rows in (
                ([], [(1, 0, 300), (2, 0, 5)]),
                ([(1, 300)], [(2, 5, 30)]),
                ([(2, 35), (1, 301)], []),
                ([], [(1, 2100, 70)]),  # late enough for FP8 products, and for split keys
            ):
                batch = Batch.from_rows(*rows, table)
                tokens = tokens_in(batch) + 7
                batch = with_empty_rows(batch, 3, 2) if rows[1] else batch
                q, k, v = (normal(tokens, heads * head_size) for heads in (6, 2, 2))
                gate = normal(*q.shape) if gated else None
                with patch.object(operations.card, "multiprocessors", 5):  # so that blocks draw more work
                    operations.attention(q, k, v, layer, cache, batch, gate=gate)
            for split, width in itertools.product(splits, (1, 6)):
                batch = Batch.from_rows([(1, 810), (2, 3)], [], table, width)
                with patch.object(operations.attention_kernels, "_splits", return_value=split):
                    operations.attention(q, k, v, layer, cache, batch, gate=gate)


def norms_and_sampling(portable):
    operations = kernels(portable=portable)
    for width in (72, 4104, 8200):
        weight = torch.rand(width, device=GPU)
        operations.add_rms_norm(normal(3, width), normal(3, width), weight, 1e-5)
        operations.gated_norm(normal(3, width), normal(3, width), weight, width, 1e-5, None, torch.abs)
        inbox = normal(2 * 2 * 3, width).view(inbox_shape(2, 3, width))
        exchange = PeerExchange(operations.card, 0, inbox, inbox.unbind())  # It is its own peer.
        with patch.object(operations.card, "multiprocessors", 1):
            for _ in range(3):
                exchange.add_rms_norm(normal(3, width), normal(3, width), weight, 1e-5)
    slots = torch.arange(2, dtype=torch.int32, device=GPU)
    batch = with_empty_rows(batch_of([(1, 0)], [(2, 0, 3)]), 1, 1)
    operations.begin_step(slots.new_full((4,), -1), batch, slots.new_zeros(3), slots.new_zeros(3))
    operations.transfer(slots.cpu().pin_memory(), slots)
    operations.put(slots.new_zeros((2, 3)), slots, slots.new_ones(6))
    operations.put(slots.new_zeros((2, 2)), slots, slots, slots)
    operations.take(normal(2, 300), slots)
    head = operations.prepare(inputs.random_weights(WeightFormat.DENSE, 1000, 288))
    with forced(operations, Direct(8, 2, 2)):
        for x in (normal(1, 288), 0 * normal(1, 288)):  # which lists every row
            operations.greedy_head(head, 997)(x, torch.empty(1, 1000, device=GPU))
    settings = inputs.sampling_settings(2, GPU, top_k=40, top_p=0.5)
    logits = torch.randn(2, 70003, device=GPU)
    operations.draw_shard(logits, 8, settings, slots, slots, lambda own: torch.stack((own, own)))
    operations.sample(logits[:, :5003], inputs.sampling_settings(2, GPU, top_k=400, top_p=0.5), slots, slots)


def drafting(portable):
    operations = kernels(portable=portable, drafts=3)
    test_drafting.fill_and_keep(operations, forced=False, span=8)
    test_drafting.test_a_short_vocabularys_logits_are_spread_over_the_whole(lambda: operations)
    for shape in test_drafting.HEADS.values():
        test_drafting.follow(operations, shape, 2056)


if __name__ == "__main__":
    parts = [products, single, mamba, delta_net, attention, norms_and_sampling, drafting]
    for part in [part for part in parts if part.__name__ in sys.argv] or parts:
        part("--portable" in sys.argv)
        torch.cuda.synchronize()
        print("launched", part.__name__, flush=True)
