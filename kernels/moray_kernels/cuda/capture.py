"""Captures work as a CUDA graph."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def capture(pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    """On the current stream, which cannot be the default one. Unlike torch's own, it waits for nothing."""
    graph = torch.cuda.CUDAGraph()
    collecting = gc.isenabled()
    gc.disable()  # Collecting an old graph or event would break the capture.
    try:
        # NCCL's watchdog thread polls events meanwhile, which the default mode takes for an error.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()
    finally:
        if collecting:
            gc.enable()
