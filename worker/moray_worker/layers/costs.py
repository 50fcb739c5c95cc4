"""The least that a decode step must move and compute, which `moray bench --profile` shows as floors."""

from typing import NamedTuple

from moray_kernels import AttentionShape, Experts, KernelOptions, MambaShape, Matrix


class Cost(NamedTuple):
    part: str
    moved_bytes: float
    flops: float = 0


def product_cost(matrix: Matrix, rows: int) -> Cost:
    return Cost("dense", matrix.nbytes, 2 * rows * matrix.rows * matrix.depth)


def experts_cost(layer: Experts, rows: int) -> Cost:
    """With the experts chosen uniformly at random."""
    routed, top_k, shared = layer.router.rows, layer.routing.top_k, layer.routing.shared
    used = shared + routed * (1 - (1 - top_k / routed) ** rows)
    weights = sum(matrix.rows * matrix.depth for matrix in (layer.up, layer.down))
    moved = (layer.up.nbytes + layer.down.nbytes) * used / (routed + shared)
    return Cost("experts", moved, 2 * rows * (top_k + shared) * weights)


def cache_cost(shape: AttentionShape | MambaShape, options: KernelOptions, rows: int, context: int) -> Cost:
    """One read of what the sequences keep."""
    if isinstance(shape, MambaShape):
        return Cost("ssm", rows * shape.width * shape.state_size * options.state_dtype.itemsize)
    tokens = rows * min(context, shape.window or context)
    return Cost("attention", 2 * tokens * shape.kv_heads * shape.head_size * options.kv_dtype.itemsize)
