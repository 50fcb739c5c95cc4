"""The Philox 4x32 counter-based generator (Salmon et al., 2011), bit for bit as the kernels compute it."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)
_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(counter: tuple[ArrayLike, ...], key: tuple[int, int], rounds: int) -> NDArray[np.uint32]:
    """Four random words, along a new last axis, for each counter of four words."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, dtype=np.uint64) for word in counter))
    for index in range(rounds):
        low_key, high_key = (
            np.uint64(k + index * step) & _LOW for k, step in zip(key, _KEY_STEPS, strict=True)
        )
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (
            (second >> _HALF) ^ b ^ low_key,
            second & _LOW,
            (first >> _HALF) ^ d ^ high_key,
            first & _LOW,
        )
    return np.stack((a, b, c, d), axis=-1).astype(np.uint32)
