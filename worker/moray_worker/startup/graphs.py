"""CUDA graphs for decode-only steps."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from moray_kernels.cuda.capture import capture
from moray_worker.execution.runner import Runner
from moray_worker.startup.warm_up import Progress, padding_plan


def graph_rows_up_to(most: int) -> tuple[int, ...]:
    """Sizes close enough together that padding rows cost little."""
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 32), *range(512, most, 128)]
    return (*(size for size in sizes if size < most), most)


def capture_graphs(runner: Runner, progress: Progress) -> None:
    """Largest first and in one pool, so that every graph fits in the memory of the first.

    Sharing is safe because a graph leaves nothing in the pool: it reads the runner's buffers, and writes
    the caches and the runner's logits.
    """
    sizes = sorted(runner.limits.graph_rows, reverse=True)
    pool = torch.cuda.graph_pool_handle()
    with _capturing_stream():
        for done, rows in enumerate(sizes):
            progress("capturing graphs", done / len(sizes))
            plan = padding_plan(decode_rows=rows, graphed=True)
            # An eager run on this same stream compiles, tunes and makes workspaces, as no capture may.
            runner.run_alone(plan)
            with capture(pool) as graph:
                logits = runner.decode(plan)
            runner.graphs[rows] = graph, logits
            # The first replay uploads the graph, which a request should not have to wait for.
            runner.run_alone(plan)


@contextmanager
def _capturing_stream() -> Iterator[None]:
    """A side stream, since the default one cannot be captured."""
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # Blocks that the eager runs cached can serve only the side stream.
