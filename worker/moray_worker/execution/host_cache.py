"""Host memory for snapshots that the device has given up. Copies to and from it do not wait."""

import mmap
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moray_worker.contract.errors import StartupError
from moray_worker.scheduling.moves import HOST_BLOCK_BYTES

_BYTES_AT_ONCE = 64 * 2**20  # Bounds the device memory that entries are gathered in.


class HostCache:
    """A snapshot is its slot and then its pages. Each is its bytes in every stack, one after another."""

    def __init__(
        self, size: int, slot_stacks: list[Tensor], page_stacks: list[Tensor], device: torch.device
    ) -> None:
        self._device = device
        self._slot_stacks = [stack.transpose(0, 1) for stack in slot_stacks]
        self._page_stacks = [stack.transpose(0, 1) for stack in page_stacks]
        self._memory = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        if device.type == "cuda":
            # In place, since torch's own pinned memory comes in powers of two.
            if int(torch.cuda.cudart().cudaHostRegister(self._memory.data_ptr(), size, 0)):
                raise StartupError(f"cannot pin {size / 2**30:.1f} GiB of memory; lower --cpu-cache-size")
            weakref.finalize(self, _unpin, self._memory).atexit = False

    def store(self, block: int, slot: int, pages: Sequence[int]) -> None:
        for stacks, entries, host in self._pieces(block, slot, pages):
            host.copy_(torch.cat([stack[entries].flatten(1) for stack in stacks], dim=1), non_blocking=True)

    def load(self, block: int, slot: int, pages: Sequence[int]) -> None:
        for stacks, entries, host in self._pieces(block, slot, pages):
            widths = [stack[0].numel() for stack in stacks]
            parts = host.to(self._device, non_blocking=True).split(widths, dim=1)
            for stack, part in zip(stacks, parts, strict=True):
                stack[entries] = part.unflatten(1, stack.shape[1:])

    def _pieces(
        self, block: int, slot: int, pages: Sequence[int]
    ) -> Iterator[tuple[list[Tensor], Tensor, Tensor]]:
        """Stacks, some of their entries, and the `[entries, bytes]` of host memory that belong to those."""
        numbers = torch.tensor([slot, *pages], device="cpu", pin_memory=self._device.type == "cuda")
        numbers = numbers.to(self._device, non_blocking=True)
        start = block * HOST_BLOCK_BYTES
        for stacks, wanted in ((self._slot_stacks, numbers[:1]), (self._page_stacks, numbers[1:])):
            if width := sum(stack[0].numel() for stack in stacks):
                for entries in wanted.split(max(1, _BYTES_AT_ONCE // width)):
                    end = start + len(entries) * width
                    yield stacks, entries, self._memory[start:end].view(-1, width)
                    start = end


def _unpin(memory: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
