"""Read slices of tensors from mapped GGUF files, undoing what llama.cpp's converter did to them."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from moray_worker.checkpoint.source import Read, Source, refuse_tensors, without_ones
from moray_worker.contract.errors import StartupError
from moray_worker.describe.config import Config
from moray_worker.describe.gguf.files import Gguf
from moray_worker.describe.gguf.header import StoredTensor
from moray_worker.describe.gguf.names import gguf_name

_PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufSource(Source):
    def __init__(self, gguf: Gguf, config: Config, norm_offset: float) -> None:
        self._norm_offset = norm_offset
        self._tensors = gguf.tensors
        self._interleaved_rope = config.get("model_type") == "llama"
        self._head_size = config.count("head_dim")

    def has(self, name: str) -> bool:
        return gguf_name(name) in self._tensors

    def check(self, reads: Iterable[Read]) -> None:
        wanted = {gguf_name(name): read for read in reads for name in read.names[:1]}
        refuse_tensors("lacks", [name for name in wanted if name not in self._tensors])
        for name, read in wanted.items():
            stored = self._tensors[name]
            if not _fits(stored, read):
                quantized = read.dtype == torch.uint8
                shape = (read.shape[0], read.shape[1] * stored.type.block_values) if quantized else read.shape
                kind = "" if quantized else "plain floats "
                raise StartupError(
                    f"tensor {name} in {stored.file} is {stored.type.name} {list(stored.shape)}, "
                    f"but the header's sizes call for {kind}{[*read.stack, *shape]}"
                )
        refuse_tensors("holds unknown", [name for name in self._tensors if name not in wanted])

    def read(self, read: Read, device: torch.device) -> Tensor:
        name = gguf_name(read.names[0])
        stored = self._tensors[name]
        # Mapped for each read, since pages that were read count as this process's memory until unmapped.
        mapped = np.memmap(stored.file, np.uint8, "r", stored.offset, (stored.nbytes,))
        wanted = (slice(None),) * len(read.stack) + read.slices
        tensor = torch.from_numpy(np.array(mapped.reshape(*read.stack, *read.shape, -1)[wanted])).to(device)
        tensor = tensor.view(_PLAIN_TYPES.get(stored.type.name, torch.uint8)).squeeze(-1)
        if name.endswith(".ssm_a"):
            return tensor.float().neg().log()
        if self._norm_offset and name.endswith("norm.weight") and ".ssm_norm." not in name:
            return tensor.float() - self._norm_offset
        if self._interleaved_rope and (".attn_q." in name or ".attn_k." in name):
            # llama.cpp turns neighbouring rows together, and Moray rows that are half a head apart.
            return (
                tensor.unflatten(0, (-1, self._head_size // 2, 2)).transpose(1, 2).flatten(0, 2).contiguous()
            )
        return tensor


def _fits(stored: StoredTensor, read: Read) -> bool:
    shape = (*read.stack, *read.shape)
    if stored.type.name not in _PLAIN_TYPES:
        *outer, depth = stored.shape
        return shape == (*outer, depth // stored.type.block_values, stored.type.block_bytes)
    # The converter drops and adds dimensions of 1, and gives the gated norm a row for each group.
    return without_ones(shape) in (without_ones(stored.shape), (math.prod(stored.shape),))
