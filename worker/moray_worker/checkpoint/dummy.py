"""Random weights, made on the device, for a model of which there is only the config."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from moray_worker.checkpoint.source import Read, Records, Source


class DummySource(Source):
    """Each tensor is seeded by its name and made whole, so the model is the same at any number of ranks."""

    def has(self, name: str) -> bool:
        return False

    def check(self, reads: Iterable[Read]) -> None:
        """Whatever is asked for can be made."""

    def read(self, read: Read, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(read.names[0].encode()))
        whole = torch.empty((*read.stack, *read.shape), dtype=read.dtype, device=device)
        if isinstance(read.dummy, range):
            whole.view(torch.uint8).random_(read.dummy.start, read.dummy.stop, generator=generator)
        elif isinstance(read.dummy, Records):
            halves = whole.random_(generator=generator).view(torch.float16)
            signs = torch.empty_like(halves[..., 0]).bernoulli_(generator=generator) * 2 - 1
            for start, value in read.dummy.halves:
                halves[..., start // 2] = signs * value
        else:
            drawn = torch.empty_like(whole, dtype=torch.bfloat16) if whole.element_size() == 1 else whole
            whole = drawn.normal_(read.dummy.mean, read.dummy.std, generator=generator).to(read.dtype)
        if whole.shape == read.result_shape:
            return whole
        every_expert = (slice(None),) * len(read.stack)
        return whole[every_expert + read.slices].clone(memory_format=torch.contiguous_format)
