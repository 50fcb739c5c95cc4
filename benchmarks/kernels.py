"""Time Moray's kernels at the real models' shapes, and print one JSON line for each.

    python -m benchmarks.kernels experts portable_experts dense ssu scan attention drift

Shapes, routing and method are those of peers.py, so run both together on one card.
"""

import sys
from functools import partial

import torch

from benchmarks.timing import microseconds, report
from moray_kernels import Attention, Batch, KernelOptions, MambaShape, WeightFormat, create_operations
from moray_kernels.caches import DEFERRED_STEPS
from tests.kernels import inputs
from tests.kernels.inputs import GPU, kernels, normal

MAMBA = {"nemotron": inputs.NEMOTRON_MAMBA, "falcon": inputs.FALCON_MAMBA}
ALGORITHMS = ("simple", "vertical", "horizontal", "deferred", "auto")
STATES = {
    "float32": {},
    "float16 stochastic": {"state_dtype": torch.float16, "stochastic_rounding": True, "philox_rounds": 5},
}
NO_PAGES = torch.zeros((1, 1), dtype=torch.int32, device=GPU)


def experts(portable=False):
    """`products` is both products with the activation, which the peers leave out; `layer` is everything."""
    operations = kernels(portable=portable)
    for model, (count, top_k, _, hidden, width) in inputs.EXPERT_SHAPES.items():
        weight_format = WeightFormat.NVFP4 if model == "nemotron" else WeightFormat.MXFP4
        layer = inputs.random_experts([operations], weight_format, count, top_k, 0, hidden, width)[0]
        for tokens in (1, 8, 32, 128, 512, 8192):
            x = normal(tokens, hidden)
            torch.manual_seed(tokens)
            scores = torch.rand(tokens, count, device=GPU)
            # A weighted draw in which the n-th expert is 1/n as popular as the first.
            zipf = scores.log() * torch.arange(1, count + 1, device=GPU)
            chosen, skewed = (ranking.topk(top_k).indices.int() for ranking in (scores, zipf))
            routes = operations.products.route_apart(x, layer, chosen)
            report(
                op="experts",
                portable=portable,
                model=model,
                tokens=tokens,
                products=microseconds(partial(operations.products.run_experts, x, layer, routes)),
                layer=microseconds(partial(operations.experts, x, layer, chosen)),
                skewed_layer=microseconds(partial(operations.experts, x, layer, skewed)),
            )


def portable_experts():
    experts(portable=True)


def dense():
    """Twenty distinct matrices in one graph, beside cuBLAS on bfloat16 ones."""
    operations = kernels()

    def each(multiply, x, matrices, out):
        return round(microseconds(lambda: [multiply(x, matrix, out=out) for matrix in matrices], 5) / 20, 1)

    for rows, depth in ((10304, 2688), (2688, 4096)):
        weights = [inputs.random_weights(WeightFormat.NVFP4, rows, depth) for _ in range(20)]
        packed, plain = map(operations.prepare, weights), (w.dequantize().bfloat16().T for w in weights)
        packed, plain = list(packed), list(plain)
        for tokens in (1, 16, 32, 128, 512, 2048, 8192):
            x, out = normal(tokens, depth), normal(tokens, rows)
            times = {
                "moray": each(operations.linear, x, packed, out),
                "cublas": each(torch.mm, x, plain, out),
            }
            report(op="dense", rows=rows, depth=depth, tokens=tokens, **times)


def ssu():
    """The mean over a write cycle, each step timed alone."""
    for model, shape in MAMBA.items():
        layer = inputs.random_mamba(shape)
        for state, options in STATES.items():
            for rows in (1, 64, 512):
                batch = Batch.from_rows(
                    [(slot + 1, 5) for slot in torch.randperm(rows).tolist()], [], NO_PAGES
                )
                xbc, dt, times = normal(rows, shape.conv_channels), normal(rows, shape.heads), {}
                for algorithm in ALGORITHMS:
                    operations = kernels(ssu_algorithm=algorithm, **options)
                    cache = shape.cache_layout(operations.options).allocate(rows + 1, GPU)
                    cache["state"].normal_()
                    step = partial(operations.ssm, xbc, dt, layer, cache, batch)
                    times[algorithm] = microseconds(step, repeats=5, cycle=DEFERRED_STEPS)
                report(op="ssu", model=model, state=state, batch=rows, **times)


def scan():
    operations = kernels(ssu_algorithm="simple")
    for model, shape in MAMBA.items():
        layer = inputs.random_mamba(shape)
        for sequences, length in ((1, 512), (8, 1024), (1, 8192)):
            cache = shape.cache_layout(operations.options).allocate(sequences + 1, GPU)
            cache["state"].normal_()
            batch = Batch.from_rows([], [(slot + 1, 1, length) for slot in range(sequences)], NO_PAGES)
            xbc, dt = (normal(sequences * length, width) for width in (shape.conv_channels, shape.heads))
            time = microseconds(partial(operations.ssm, xbc, dt, layer, cache, batch))
            report(op="scan", model=model, sequences=sequences, length=length, moray=time)


def attention():
    """Without the cache write, which the peer's figure leaves out too."""
    for model, shape, fp8, rows, length in (
        ("nemotron", inputs.NEMOTRON_ATTENTION, False, 128, 2048),
        ("nemotron", inputs.NEMOTRON_ATTENTION, True, 128, 2048),
        ("falcon", inputs.FALCON_ATTENTION, False, 128, 2048),
        ("gpt-oss-20b", inputs.GPT_OSS_ATTENTION, False, 128, 2048),
        ("nemotron", inputs.NEMOTRON_ATTENTION, True, 512, 5120),
    ):
        operations, table = kernels(fp8_kv_cache=fp8), inputs.shuffled_page_table(rows, length)
        cache = shape.cache_layout(operations.options).allocate(table.numel(), GPU)
        for tensor in cache.values():
            tensor.copy_(normal(*tensor.shape))
        batch = Batch.from_rows([(slot + 1, length - 1) for slot in range(rows)], [], table)
        q, out = normal(2, rows, shape.heads * shape.head_size)
        layer = Attention(shape, sinks=normal(shape.heads).float() if "gpt-oss" in model else None)
        time = microseconds(partial(operations.attention_kernels.decode, q, layer, cache, batch, out))
        report(op="attention", model=model, fp8=fp8, batch=rows, length=length, moray=time)


def drift(steps=8192):
    """The state's error against float64 after many steps with heads that forget in about 10,000."""
    shape = MambaShape(heads=8, head_size=64, groups=1, state_size=128)
    ones = torch.ones(shape.heads, device=GPU)
    layer = inputs.random_mamba(shape, decay_rate=-0.1 * ones, dt_bias=-7 * ones)
    # Inputs with a mean, so that the state grows, and small additions to it are at risk.
    xbc, dt = normal(steps, shape.conv_channels) + 1, normal(steps, shape.heads) / 2
    x, b, _ = xbc.double().split((shape.width, shape.state_size, shape.state_size), dim=1)
    deltas = torch.nn.functional.softplus(dt.double() + layer.dt_bias)
    weights = deltas * (layer.decay_rate * (deltas.sum(0) - deltas.cumsum(0))).exp()
    exact = torch.einsum("th,thp,tn->hpn", weights, x.unflatten(1, (shape.heads, -1)), b)

    slots, positions = torch.ones(1, dtype=torch.int32, device=GPU), torch.arange(steps, device=GPU).int()
    for state, options in (STATES | {"float16 nearest": {"state_dtype": torch.float16}}).items():
        for algorithm in ALGORITHMS[:4]:
            operations = create_operations(KernelOptions(ssu_algorithm=algorithm, **options), GPU)
            cache = shape.cache_layout(operations.options).allocate(2, GPU)
            for row, step, position in zip(xbc[:, None], dt[:, None], positions[:, None], strict=True):
                operations.ssm(row, step, layer, cache, Batch(1, slots, position, NO_PAGES))
            error = (cache["state"][1] - exact) / exact.square().mean().sqrt()
            rms, bias = error.square().mean().sqrt().item(), error.mean().item()
            report(op="drift", state=state, algorithm=algorithm, error=f"{rms:.1e}", bias=f"{bias:.1e}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
        torch.cuda.empty_cache()
