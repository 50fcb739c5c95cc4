"""A shard's draw as one int64, so that an all-reduce can find the winner. sampling.cu writes the same.

The high bits sort as the float64 of logit / temperature + noise does. The low bits are the inverse of the
token plus one, so that a tie goes to the lower token, and -1 has a code.
"""

import struct

from torch import Tensor

from moray_kernels.options import KernelError

_TOKEN_MASK = (1 << 22) - 1


def candidate(value: float, token: int) -> int:
    (bits,) = struct.unpack("q", struct.pack("d", value + 0.0))  # adding zero makes -0 equal to +0
    key = bits ^ (2**63 - 1) if bits < 0 else bits
    return key & ~_TOKEN_MASK | ~(token + 1) & _TOKEN_MASK


def tokens_of(winners: Tensor) -> Tensor:
    return _TOKEN_MASK - 1 - (winners.int() & _TOKEN_MASK)


def check_shard(first_token: int, size: int) -> None:
    if first_token % 4 or not 0 <= first_token <= _TOKEN_MASK - size:
        raise KernelError(f"a shard of logits starts at a multiple of 4, and ends before token {_TOKEN_MASK}")
