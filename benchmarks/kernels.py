"""Time decode attention alone. `moray bench kernels` times every kernel, beside its peers."""

from functools import partial

from benchmarks.timing import microseconds, report
from moray_kernels import Attention, Batch
from tests.kernels import inputs
from tests.kernels.inputs import GPU, kernels, normal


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


if __name__ == "__main__":
    attention()
