"""The Marlin-method products against float32."""

import contextlib
import dataclasses
import json
import random

import pytest
import torch

from moray_kernels import (
    Activation,
    KernelError,
    KernelOptions,
    Routing,
    WeightFormat,
    Weights,
    create_operations,
)
from moray_kernels.cuda.tiles import Dense, Direct, Large, Tiled
from tests.kernels.inputs import (
    EXPERT_SHAPES,
    GPU,
    assert_close,
    column_slice,
    kernels,
    normal,
    random_experts,
    random_weights,
    reference,
)

pytestmark = pytest.mark.gpu

FORMATS = [WeightFormat.DENSE, WeightFormat.MXFP4, WeightFormat.NVFP4]
METHODS = [
    *(Direct(8, 4, 1), Direct(8, 1, 16), Direct(16, 1, 3), Direct(32, 2, 2), Direct(32, 1, 6)),
    *(Tiled(16, 1, 2), Tiled(32, 3), Tiled(64, 4), Tiled(96, 2), Tiled(128, 1), Tiled(128, 4)),
    *(Dense(16, 1, 8, 6), Dense(16, 2, 1, 4), Dense(32, 2, 3), Dense(48, 4, 6), Dense(64, 3, 1, 3)),
    *(Dense(80, 1, 4), Dense(96, 4, 2), Dense(112, 3, 5), Dense(128, 5), Dense(144, 10), Dense(160, 4)),
    *(Dense(112, 7), Dense(128, 4, 2), Dense(128, 10), Large()),
]


@contextlib.contextmanager
def forced(operations, method):
    operations.products.forced = method
    try:
        yield
    finally:
        operations.products.forced = None


def methods_for(operations, matrix):
    return [method for method in METHODS if method.fits(operations.card, matrix)]


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("rows, depth", [(16, 32), (200, 1440), (592, 928)])
@pytest.mark.parametrize("activation", [None, "relu_squared", "silu_gated", "clamped_swiglu"])
def test_every_method_at_awkward_shapes(portable, weight_format, rows, depth, activation):
    operations, oracle = kernels(portable=portable), reference()
    if weight_format is not WeightFormat.MXFP4 and depth == 928:
        depth = 464
    weights = random_weights(weight_format, rows, depth, bias=True)
    activation = activation and Activation(activation, limit=1.5)
    matrix = operations.prepare(weights)
    for tokens in (1, 7, 23, 41, 77, 110, 128, 301):
        x = column_slice(tokens, depth)
        expected = oracle.linear(x.float(), oracle.prepare(weights), activation)
        for method in methods_for(operations, matrix):
            out = column_slice(*expected.shape)
            with forced(operations, method):
                operations.linear(x, matrix, activation, out=out)
            assert_close(out, expected)
            assert out._base.isnan().sum() == out._base.numel() - out.numel(), "wrote outside its columns"


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("rows, depth", [(10304, 2688), (2688, 4096)])
def test_the_chosen_method_at_real_shapes(portable, weight_format, rows, depth):
    operations, oracle = kernels(portable=portable), reference()
    weights = random_weights(weight_format, rows, depth, bias=True)
    matrix, plain = operations.prepare(weights), oracle.prepare(weights)
    for tokens in (1, 20, 512, 2100):
        x = normal(tokens, depth)
        assert_close(operations.linear(x, matrix), oracle.linear(x.float(), plain))
        assert_close(operations.logits(x, matrix), oracle.logits(x.float(), plain), 1e-4)
        gated = Activation("silu_gated")
        assert_close(operations.linear(x, matrix, gated), oracle.linear(x.float(), plain, gated), 2**-5)


@pytest.mark.parametrize(
    "weight_format, details",
    [
        (WeightFormat.INT4, {}),
        (WeightFormat.INT4, {"offsets": True}),
        (WeightFormat.INT4, {"group": 128}),
        (WeightFormat.INT4, {"group": 128, "offsets": True}),
        (WeightFormat.INT8, {}),
        (WeightFormat.INT8, {"block": 16}),
        (WeightFormat.INT8, {"offsets": True}),
        (WeightFormat.FP8, {}),
        (WeightFormat.FP8, {"block": 32}),
    ],
)
def test_integer_and_fp8_weights(portable, weight_format, details):
    operations, oracle = kernels(portable=portable), reference()
    depth = (
        1472 if "group" in details else 1448 if weight_format is WeightFormat.FP8 and not details else 1440
    )
    weights = random_weights(weight_format, 200, depth, bias=True, **details)
    matrix = operations.prepare(weights)
    assert ("grouped" in matrix.layout.name) == ("group" in details)
    for tokens in (1, 23, 150):
        x = column_slice(tokens, weights.depth)
        for method in methods_for(operations, matrix):
            with forced(operations, method):
                # These weights, unlike FP4's, are rounded to bfloat16 on their way.
                assert_close(
                    operations.linear(x, matrix), oracle.linear(x.float(), oracle.prepare(weights)), 2**-6
                )


@pytest.mark.parametrize("weight_format", [*FORMATS, WeightFormat.FP8])
def test_a_dense_tile_runs_right_if_it_is_said_to_fit_and_is_refused_if_not(weight_format):
    operations, oracle, generator = kernels(), reference(), random.Random(0)
    if not operations.card.is_hopper:
        pytest.skip("dense tiles need Hopper")
    fitted = []
    for _ in range(30):
        rows, depth = 2 * generator.randint(1, 700), 32 * generator.choice([1, 2, 3, 5, 9, 28, 45])
        weights = random_weights(weight_format, rows, depth, bias=True)
        matrix, x = operations.prepare(weights), column_slice(generator.randint(1, 400), depth)
        expected = oracle.linear(x.float(), oracle.prepare(weights))
        for _ in range(20):
            panels, splits = generator.choice([1, 2, 3, 4, 5, 7, 24]), generator.choice([1, 1, 2, 3, 4, 6, 8])
            tile = Dense(16 * generator.randint(1, 10), panels, splits, generator.randint(1, 3))
            out = column_slice(*expected.shape).fill_(torch.nan)
            fitted.append(tile.fits(operations.card, matrix))
            with forced(operations, tile):
                if fitted[-1]:
                    assert_close(operations.linear(x, matrix, out=out), expected, 2**-6)
                else:
                    with pytest.raises(KernelError, match="tile"):
                        operations.linear(x, matrix, out=out)
    assert 100 < sum(fitted) < 500


@pytest.mark.parametrize("method", [Direct(8, 1, 4), Tiled(32, 2), Dense(32, 2, 2), Dense(128, 4)])
@pytest.mark.parametrize("weight_format", [WeightFormat.MXFP4, WeightFormat.NVFP4])
def test_every_code_times_every_scale_is_exact(portable, weight_format, method):
    if weight_format is WeightFormat.NVFP4:
        scales = [byte for byte in range(256) if byte & 127 != 127]
        values = torch.tensor(scales, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    else:
        scales = list(range(4, 252))
        values = 2.0 ** (torch.tensor(scales).double() - 127)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    # Each of the 16 codes comes to lie in each of a word's eight places.
    codes = (torch.arange(256) // 16 + torch.arange(256)) % 16
    packed = (codes[0::2] | codes[1::2] << 4).byte().repeat(len(scales), 1)
    blocks = torch.tensor(scales, dtype=torch.uint8)[:, None].repeat(1, 256 // weight_format.block)
    operations = kernels(portable=portable)
    matrix = operations.prepare(Weights(weight_format, packed, blocks))
    if not method.fits(operations.card, matrix):
        pytest.skip("dense tiles need Hopper")
    with forced(operations, method):
        table = operations.logits(torch.eye(256, dtype=torch.bfloat16, device=GPU), matrix)
    assert torch.equal(table.cpu().double(), torch.cat((sizes, -sizes))[codes, None] * values)


@pytest.mark.parametrize("method", [Direct(8, 1, 4), Tiled(32, 2), Dense(32, 1)])
@pytest.mark.parametrize("row_scale", [2.0**-20, 1.0, 1024.0])
def test_every_fp8_code_is_exact_even_for_small_activations(portable, method, row_scale):
    codes = torch.arange(256, dtype=torch.uint8)
    codes[codes & 127 == 127] = 0  # NaN
    values = torch.stack([codes.roll(row) for row in range(64)]).view(torch.float8_e4m3fn)
    operations = kernels(portable=portable)
    matrix = operations.prepare(Weights(WeightFormat.FP8, values, row_scales=torch.full((64,), row_scale)))
    if not method.fits(operations.card, matrix):
        pytest.skip("dense tiles need Hopper")
    for size in (1, 2.0**-16):
        with forced(operations, method):
            table = operations.logits(size * torch.eye(256, dtype=torch.bfloat16, device=GPU), matrix)
        assert torch.equal(table.cpu(), values.float().T * row_scale * size)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_every_method_for_awkward_experts(portable, weight_format):
    operations, oracle = kernels(portable=portable), reference()
    layer, plain = random_experts((operations, oracle), weight_format, 37, 3, 2, 224, 160)
    for tokens in (1, 5, 33, 300):
        x = normal(tokens, 224)
        skewed = (
            (torch.rand(tokens, 37, device=GPU) * 0.9 ** torch.arange(37, device=GPU)).topk(3).indices.int()
        )
        for choices in (None, skewed):
            expected = oracle.experts(x.float(), plain, choices)
            for method in methods_for(operations, layer.up):
                with forced(operations, method):
                    assert_close(operations.experts(x, layer, choices), expected, 2**-5)


@pytest.mark.parametrize("model", ["gpt-oss-20b", "nemotron"])
def test_experts_at_real_shapes(portable, model):
    operations, oracle = kernels(portable=portable), reference()
    weight_format = WeightFormat.NVFP4 if model == "nemotron" else WeightFormat.MXFP4
    layer, plain = random_experts((operations, oracle), weight_format, *EXPERT_SHAPES[model])
    x = normal(1500, layer.up.depth)
    choices = oracle.choose_experts(x.float(), plain)
    expected = oracle.experts(x.float(), plain, choices)
    for tokens in (1, 32, 512, 1500):
        assert_close(operations.experts(x[:tokens], layer, choices[:tokens]), expected[:tokens], 2**-5)
    # Unforced, only a near-tie within the router's 16 bits may choose otherwise.
    differing = (operations.experts(x, layer) != operations.experts(x, layer, choices)).float().mean(1) > 0.2
    assert differing.sum() <= 2


@pytest.mark.parametrize(
    "experts, weight_format", [(20, FORMATS[1]), (100, FORMATS[2]), (200, FORMATS[1]), (500, FORMATS[2])]
)
def test_every_way_of_routing_chooses_alike(portable, experts, weight_format):
    operations, oracle = kernels(portable=portable), reference()
    layer, plain = random_experts((operations, oracle), weight_format, experts, 4, 0, 544, 64)
    x = normal(1100, 544)
    expected = oracle.choose_experts(x.float(), plain).sort().values
    for tokens in (3, 77, 131, 700, 1100):
        routes = operations.expert_kernels.route_apart(x[:tokens], layer)
        chosen, places = routes.places.long().unbind(1)
        assert (chosen.view(tokens, 4).sort().values != expected[:tokens]).any(1).sum() <= 1  # a near-tie
        assert routes.lists[chosen, places].tolist() == list(range(4 * tokens))
        assert torch.equal(routes.counts[:experts].long(), chosen.bincount(minlength=experts))


def with_a_gate(backends, layers, router):
    """`router`'s last row gates the shared experts."""
    return [
        dataclasses.replace(
            layer,
            router=backend.prepare_router(router),
            routing=dataclasses.replace(layer.routing, gated_shared=True),
        )
        for backend, layer in zip(backends, layers, strict=True)
    ]


@pytest.mark.parametrize("router_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("experts, top_k, stacked", [(31, 3, 2), (256, 8, 1), (256, 8, 0), (512, 10, 1)])
def test_a_gate_weighs_the_shared_expert_in_or_out_of_the_stack(
    portable, experts, top_k, stacked, router_dtype
):
    backends = operations, oracle = kernels(portable=portable), reference()
    layers = random_experts(backends, WeightFormat.NVFP4, experts, top_k, stacked, 544, 64)
    layer, plain = with_a_gate(backends, layers, normal(experts + 1, 544, dtype=router_dtype) / 10)
    x, shared = normal(900, 544), None if stacked else normal(900, 544)
    choices = oracle.choose_experts(x.float(), plain)
    expected = oracle.experts(x.float(), plain, choices, shared=shared)
    for tokens in (1, 77, 300, 900):
        actual = operations.experts(
            x[:tokens], layer, choices[:tokens], shared=None if stacked else shared[:tokens]
        )
        assert_close(actual, expected[:tokens], 2**-5)


def test_latent_experts_read_their_own_inputs_and_take_22_of_512(portable):
    backends = operations, oracle = kernels(portable=portable), reference()
    router = normal(512, 4096) / 64
    layer, plain = (
        dataclasses.replace(each, router=backend.prepare_router(router))
        for backend, each in zip(
            backends, random_experts(backends, FORMATS[2], 512, 22, 0, 256, 192), strict=True
        )
    )
    x, latent = normal(300, 4096), normal(300, 256)
    choices = oracle.choose_experts(x.float(), plain)
    expected = oracle.experts(x.float(), plain, choices, inputs=latent.float())
    for tokens in (1, 9, 300):
        chosen = operations.expert_kernels.route_apart(x[:tokens], layer).places[:, 0].view(tokens, 22)
        assert (chosen.sort().values != choices[:tokens].sort().values).any(1).sum() <= 1  # a near-tie
        actual = operations.experts(x[:tokens], layer, choices[:tokens], inputs=latent[:tokens])
        assert_close(actual, expected[:tokens], 2**-5)


@pytest.mark.parametrize("experts, top_k, tokens", [(64, 4, 90), (2, 1, 3), (4, 2, 700)])
def test_the_second_product_never_reads_ahead_of_the_first(portable, experts, top_k, tokens):
    operations, tile = kernels(portable=portable), Tiled(64, 3)
    layer = random_experts([operations], WeightFormat.NVFP4, experts, top_k, 1, 2688, 1856)[0]
    for x in normal(10, tokens, 2688):
        routes = operations.expert_kernels.route_apart(x, layer)
        with forced(operations, tile):
            together = operations.expert_kernels.run_experts(x, layer, routes)
        hidden, apart = x.new_empty(len(together), 1856), torch.empty_like(together)
        lists = routes.counts, routes.lists, routes.places
        operations.products.multiply(tile, x, layer.up, layer.activation, hidden, lists)
        operations.products.multiply(tile, hidden, layer.down, None, apart, lists)
        assert torch.equal(together, apart)


def test_shared_experts_that_start_beside_the_router_wait_for_their_inputs():
    operations, weight = kernels(), torch.ones(1024, device=GPU)
    layer, inputs = (
        random_experts([operations], WeightFormat.NVFP4, 32, 3, 2, 1024, 448)[0],
        normal(300, 1024),
    )

    def layers(between):
        x = inputs
        for _ in range(6):
            normed = operations.add_rms_norm(x, None, weight, 1e-5)[0]
            between()
            x = operations.experts(normed, layer)
        return x

    expected = layers(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        overlapped = layers(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(overlapped, expected)


def test_an_expert_layer_may_have_two_formats(portable):
    backends = operations, oracle = kernels(portable=portable), reference()
    down = random_weights(WeightFormat.DENSE, 9, 224, 160)
    layers = random_experts(backends, WeightFormat.NVFP4, 8, 2, 1, 224, 160)
    layer, plain = (
        dataclasses.replace(a, down=b.prepare(down)) for a, b in zip(layers, backends, strict=True)
    )
    x = normal(200, 224)
    choices = oracle.choose_experts(x.float(), plain)
    assert_close(operations.experts(x, layer, choices), oracle.experts(x.float(), plain, choices), 2**-5)


def test_each_bias_counts_by_its_routing_weight():
    operations = kernels()
    zeros = torch.zeros(2, 16, 16)
    layer = random_experts([operations], WeightFormat.DENSE, 2, 2, 0, 16, 16)[0]
    layer = dataclasses.replace(
        layer,
        router=operations.prepare_router(zeros[:, 0], torch.tensor([0.75, 0.25]).log()),
        routing=Routing(top_k=2),
        down=operations.prepare(
            Weights(WeightFormat.DENSE, zeros, bias=torch.tensor([[4.0], [8.0]]).repeat(1, 16))
        ),
    )
    assert operations.experts(normal(3, 16), layer).eq(5).all()


def test_a_token_of_nan_harms_no_other():
    operations = kernels()
    layer = random_experts([operations], WeightFormat.NVFP4, 16, 4, 1, 128, 64)[0]
    x = normal(40, 128)
    clean = operations.experts(x, layer)
    x[7] = torch.nan
    out = operations.experts(x, layer)
    assert out[7].isnan().all()
    assert torch.equal(out[:7], clean[:7]) and torch.equal(out[8:], clean[8:])


def test_uniform_routing_is_fresh_at_each_replay_of_a_graph():
    operations = kernels()
    layer = random_experts([operations], WeightFormat.MXFP4, 32, 2, 0, 64, 64)[0]
    layer = dataclasses.replace(layer, routing=dataclasses.replace(layer.routing, uniform=True))
    x = normal(1, 64)
    operations.experts(x, layer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = operations.experts(x, layer)
    seen = set()
    for _ in range(20):
        graph.replay()
        seen.add(tuple(out[0].tolist()))
    assert len(seen) >= 17


@pytest.mark.parametrize(
    "make_x, cause",
    [
        (lambda: normal(4, 96), "shape"),
        (lambda: normal(4, 64, dtype=torch.float16), "element type"),
        (lambda: normal(64, 4).T, "contiguous rows"),
        (lambda: normal(4, 72)[:, 1:65], "multiple of 16 bytes"),
        (lambda: normal(4, 64).cpu(), "GPU"),
    ],
)
def test_bad_inputs_are_refused_before_launch(make_x, cause):
    operations = kernels()
    matrix = operations.prepare(random_weights(WeightFormat.NVFP4, 64, 64))
    with pytest.raises(KernelError, match=cause):
        operations.linear(make_x(), matrix, out=normal(4, 64))


def test_a_size_first_met_in_a_capture_is_guessed_then_and_timed_later(tmp_path, monkeypatch):
    monkeypatch.setattr("moray_kernels.cuda.tuning.cache_folder", lambda: tmp_path)
    operations, oracle = create_operations(KernelOptions(), GPU), reference()
    layer, plain = random_experts((operations, oracle), WeightFormat.NVFP4, 8, 2, 1, 256, 192)
    weights, x = random_weights(WeightFormat.NVFP4, 256, 256), normal(40, 256)
    matrix, choices = operations.prepare(weights), oracle.choose_experts(x.float(), plain)
    expected = oracle.experts(x.float(), plain, choices), oracle.linear(x.float(), oracle.prepare(weights))

    def step():
        return operations.experts(x, layer, choices), operations.linear(x, matrix)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        guessed = step()
    graph.replay()
    assert not list(tmp_path.iterdir())
    for results in (guessed, step()):
        assert_close(torch.cat(results), torch.cat(expected), 2**-5)
    (file,) = tmp_path.glob("tuning/*.jsonl")
    keys = [key for line in file.read_text().strip().splitlines() for key in json.loads(line)]
    assert sorted(key.split()[0] for key in keys) == ["product", "up"]
