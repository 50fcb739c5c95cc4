"""Stand-in cache contents, for timing steps at a long context without computing that context."""

import torch

from moray_worker.layers.model import Caches

_DISTINCT_ENTRIES = 7


def fill_with_noise(caches: Caches) -> None:
    """Zeros would flatter the timing: a GPU draws less power on them, and so keeps a higher clock."""
    for tensor in (*caches.slot_tensors, *caches.page_tensors):
        if not tensor.is_floating_point():
            tensor.zero_()
            continue
        # A few entries, repeated, because there is no room for a float32 copy of a whole pool.
        for first in range(min(_DISTINCT_ENTRIES, len(tensor))):
            entry = 0.1 * torch.rand(tensor.shape[1:], device=tensor.device)
            tensor[first::_DISTINCT_ENTRIES] = entry.to(tensor.dtype)
