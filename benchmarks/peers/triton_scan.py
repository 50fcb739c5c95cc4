"""vLLM's scan, in Triton. It tunes itself on the first case of each model."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.peers import vllm_files
from moray.bench.kernels.recurrent_case import MambaCase

CHUNKS = {"nemotron": 128, "falcon": 256}
"""From each model's configuration, as vLLM takes it."""


def scan(case: MambaCase, chunk: int) -> Callable[[], Tensor]:
    chunk_scan = vllm_files.mamba_module("ssd_combined").mamba_chunk_scan_combined_varlen
    layer, (x, b, c) = case.layer, case.x_b_c
    tokens, length = len(x), len(x) // len(case.slots)
    chunks_each, out = length // chunk, x.new_empty(x.shape)

    def counting(first: int, last: int, stride: int) -> Tensor:
        return torch.arange(first, last + 1, stride, dtype=torch.int32, device=x.device)

    options = {
        "cu_seqlens": counting(0, tokens, length),
        "cu_chunk_seqlens": counting(0, tokens, chunk),
        "last_chunk_indices": counting(chunks_each - 1, tokens // chunk - 1, chunks_each),
        "seq_idx": counting(0, tokens // chunk - 1, 1) // chunks_each,
        "D": layer.skip,
        "dt_bias": layer.dt_bias,
        "initial_states": case.state[case.slots],
        "dt_softplus": True,
        "state_dtype": case.state.dtype,
    }

    def step() -> Tensor:
        chunk_scan(x, case.dt, layer.decay_rate, b, c, chunk, out=out, **options)
        return out.flatten(1)

    return step
