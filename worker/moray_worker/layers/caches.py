"""Allocates the cache tensors of one shape side by side, so that one launch copies an entry of them all."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from moray_kernels import Cache, CacheLayout

_ALIGNMENT = 512  # What torch's allocator would give each tensor.


def allocate_stacked(
    layouts: Sequence[CacheLayout], entries: int, device: torch.device
) -> tuple[list[Cache], list[Tensor]]:
    """Each layout's cache, and the same memory as bytes: `[tensors, entries, bytes]` for each shape."""
    caches: list[Cache] = [{} for _ in layouts]
    users = defaultdict(list)
    for layout, cache in zip(layouts, caches, strict=True):
        for name, kind in layout.tensors.items():
            users[kind].append((cache, name))
    stacks = []
    for (shape, dtype), members in users.items():
        entry_bytes = math.prod(shape) * dtype.itemsize
        size = entries * entry_bytes
        memory = torch.zeros((len(members), size + -size % _ALIGNMENT), dtype=torch.uint8, device=device)
        for (cache, name), row in zip(members, memory, strict=True):
            cache[name] = row[:size].view(dtype).view(entries, *shape)
        if entry_bytes:
            stacks.append(memory[:, :size].unflatten(1, (entries, entry_bytes)))
    return caches, stacks
