"""The device's side of the prefix cache: a plan's moves, and the last output of a prompt that is cached."""

import torch
from torch import Tensor

from moray_worker.contract.settings import EngineSettings
from moray_worker.execution.host_cache import HostCache
from moray_worker.execution.synthetic import fill_with_noise
from moray_worker.layers.model import Caches, Model
from moray_worker.scheduling.moves import MoveKind, decode_moves
from moray_worker.scheduling.plan import Plan
from moray_worker.scheduling.pools import CacheSizes, Limits


def cache_sizes(settings: EngineSettings, model: Model) -> CacheSizes | None:
    """None if prefix caching is off."""
    if not settings.enable_prefix_caching or settings.mamba_cache_mode == "none":
        return None
    output_bytes = model.hidden_size * model.operations.options.dtype.itemsize
    return CacheSizes(
        slot_bytes=model.slot_bytes + output_bytes if model.slot_bytes else 0,
        page_bytes=model.page_bytes,
        host_bytes=int(settings.cpu_cache_size * 2**30) // settings.tensor_parallel_size,
    )


class CacheMoves:
    """Beside each slot it keeps the hidden state of its prompt's last token, and copies it with the slot.

    Without that, the same prompt again would need a snapshot one token short, and every prompt one more
    step to take it.
    """

    def __init__(self, model: Model, limits: Limits, caches: Caches) -> None:
        sizes, device = limits.prefix_cache, model.operations.device
        self._caches = caches
        self._outputs: Tensor | None = None
        slot_stacks = caches.slot_stacks
        if sizes and sizes.slot_bytes:
            shape = (limits.slots + 1, model.hidden_size)
            self._outputs = torch.zeros(shape, dtype=model.operations.options.dtype, device=device)
            slot_stacks = [*slot_stacks, self._outputs.view(torch.uint8)[None]]
        self._stacks = {
            MoveKind.COPY_SLOT: [_widened(stack) for stack in slot_stacks],
            MoveKind.COPY_PAGE: [_widened(stack) for stack in caches.page_stacks],
        }
        if sizes and sizes.host_bytes:
            self._host = HostCache(sizes.host_bytes, slot_stacks, caches.page_stacks, device)

    def make(self, plan: Plan) -> None:
        for kind, source, target, pages in decode_moves(plan.words[plan.spans.moves].tolist()):
            if kind is MoveKind.TO_HOST:
                self._host.store(target, source, pages)
            elif kind is MoveKind.FROM_HOST:
                self._host.load(source, target, pages)
            elif kind is MoveKind.NOISE:
                fill_with_noise(self._caches)
            else:
                for stack in self._stacks[kind]:
                    stack.select(1, target).copy_(stack.select(1, source))

    def keep_outputs(self, slots: Tensor, hidden: Tensor) -> None:
        if self._outputs is not None:
            self._outputs[slots] = hidden

    def outputs_of(self, slots: Tensor) -> Tensor:
        assert self._outputs is not None
        return self._outputs.index_select(0, slots)


def _widened(stack: Tensor) -> Tensor:
    """A strided copy moves one element a thread, so single bytes would leave most of the bandwidth idle."""
    return stack.view(torch.int64) if stack.shape[2] % 8 == 0 else stack
