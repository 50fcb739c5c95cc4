"""Causal attention for prefill rows. Moray's time includes the write to the cache; the peers' does not."""

import functools
from collections.abc import Callable, Iterator

from torch import Tensor

from moray.bench.kernels import floors
from moray.bench.kernels.attention import SHAPES, random_cache
from moray.bench.kernels.cell import Cell
from moray.bench.kernels.checks import check
from moray.bench.kernels.inputs import normal, shuffled_page_table
from moray.bench.kernels.rig import Rig
from moray_kernels import Attention, Batch

_SIZES = ((2, 0, 4096), (1, 49152, 8192), (1, 30000, 400))
CASES = {
    "nemotron": tuple((kv, *sizes) for kv in ("bfloat16", "fp8") for sizes in _SIZES),
    "gpt-oss-20b": tuple(("bfloat16", *sizes) for sizes in _SIZES),
    "qwen-35b": tuple((kv, *sizes) for kv in ("bfloat16", "fp8") for sizes in _SIZES),
}
"""The cache's type, the sequences, and each one's earlier and new tokens, which fill its last page."""
_CHECKED_TOKENS = 8


def cells(rig: Rig, model: str) -> Iterator[Cell]:
    return (_cell(rig, model, *case) for case in CASES[model])


def _cell(rig: Rig, model: str, kv: str, sequences: int, context: int, length: int) -> Cell:
    shape, device, operations = SHAPES[model], rig.device, rig.operations(fp8_kv_cache=kv == "fp8")
    layer, table = Attention(shape), shuffled_page_table(sequences, context + length, device)
    cache = random_cache(shape, operations, table.numel())
    batch = Batch.from_rows([], [(row + 1, context, length) for row in range(sequences)], table)
    q, out = normal(2, sequences * length, shape.heads * shape.head_size, device=device)
    k, v = normal(2, sequences * length, shape.kv_heads * shape.head_size, device=device)
    step = functools.partial(operations.attention, q, k, v, layer, cache, batch, out)
    step()

    # The reference is slow, so it runs only the last tokens.
    checked = slice(-_CHECKED_TOKENS, None)
    last = Batch.from_rows([], [(sequences, context + length - _CHECKED_TOKENS, _CHECKED_TOKENS)], table)
    last_q, last_k, last_v = (x[checked].float() for x in (q, k, v))
    expected = rig.reference.attention(last_q, last_k, last_v, layer, cache, last)
    compare = functools.partial(check, in_fp8=kv == "fp8")
    error = compare(f"prefill of {sequences} x {length} after {context} in {kv}", out[checked], expected)

    def time_peer(peer_step: Callable[[], Tensor]) -> float:
        compare("its output", peer_step()[checked], expected)
        return rig.time(peer_step)

    return Cell(
        op="prefill",
        model=model,
        sizes={"kv": kv, "sequences": sequences, "context": context, "length": length},
        moray_us=rig.time(step),
        floor_us=rig.floor_us(floors.prefill(shape, sequences, context, length, in_fp8=kv == "fp8")),
        error=error,
        peers=rig.peers.prefill(q, layer, cache, table[1:], time_peer),
    )
