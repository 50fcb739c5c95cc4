"""FlashInfer's state updates: the three that write every step, and the one that defers its writes."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from moray.bench.kernels.recurrent_case import PHILOX_ROUNDS, MambaCase, Stepper

ALGORITHMS = ("simple", "vertical", "horizontal")
WINDOWS = (8, 16)
"""Steps from one write of `checkpointing_ssu` to the next. It allows no more than 16."""


def _one_token(tensor: Tensor) -> Tensor:
    """With no stride, so that the rows with which the kernel pads a tile have addresses inside the tensor."""
    return tensor.as_strided((len(tensor), 1, *tensor.shape[1:]), (tensor.stride(0), 0, *tensor.stride()[1:]))


def _arguments(case: MambaCase, with_token_axis: bool = False) -> dict[str, Any]:
    shape, (x, b, c) = case.layer.shape, case.x_b_c

    def for_each_row(per_head: Tensor) -> Tensor:
        return per_head.bfloat16()[..., None].expand(*per_head.shape, shape.head_size)

    tokens = {"x": x, "dt": for_each_row(case.dt), "B": b, "C": c, "out": x.new_empty(x.shape)}
    arguments = {
        **{name: _one_token(tensor) if with_token_axis else tensor for name, tensor in tokens.items()},
        "state": case.state.clone(),
        "A": case.layer.decay_rate[:, None, None].expand(-1, shape.head_size, shape.state_size),
        "D": for_each_row(case.layer.skip),
        "dt_bias": for_each_row(case.layer.dt_bias),
        "dt_softplus": True,
        "state_batch_indices": case.slots,
    }
    if case.state.dtype == torch.float16:
        arguments |= {"rand_seed": torch.tensor([7], device=x.device), "philox_rounds": PHILOX_ROUNDS}
    return arguments


def every_step(case: MambaCase, algorithm: str) -> Stepper:
    from flashinfer.mamba import selective_state_update

    arguments = _arguments(case)
    seed = arguments.get("rand_seed")
    return Stepper(
        lambda: selective_state_update(**arguments, algorithm=algorithm).flatten(1),
        lambda: None if seed is None else seed.add_(1),
    )


class Launch(NamedTuple):
    """A way to launch `checkpointing_ssu`."""

    algorithm: str
    head_splits: int
    stages: int = 0
    blocks_a_multiprocessor: int = 0


def launches(head_size: int) -> Iterator[Launch]:
    """Its defaults, and points along the main axes of its own tuner, which takes too long to run here."""
    # A block's four warps cover 64 rows of a head, and it needs at least 32.
    for splits in (splits for splits in (1, 2) if 32 <= head_size // splits <= 64):
        yield from (Launch("two-kernel", splits, n, blocks) for n in (1, 2) for blocks in (4, 8, 16, 32))
        yield Launch("monolith", splits)


class Checkpointing:
    """`checkpointing_ssu` with its rings of unwritten tokens, whose ends the caller must keep."""

    def __init__(self, case: MambaCase, window: int) -> None:
        from flashinfer.mamba import checkpointing_ssu
        from flashinfer.mamba.checkpointing_ssu import allocate_checkpointing_ssu_scratch

        shape, slots, x = case.layer.shape, len(case.state), case.xbc
        self._window, self._first, self._held = window, 0, 0
        self._firsts, self._helds = case.slots.new_zeros(slots), case.slots.new_zeros(slots)
        scratch = allocate_checkpointing_ssu_scratch(len(x), shape.heads, 1, window, x.dtype, x.device)
        self._run: Callable[..., Tensor] = functools.partial(
            checkpointing_ssu,
            x_cache=x.new_zeros((slots, shape.heads, window + 1, shape.head_size)),
            B_cache=x.new_zeros((slots, shape.groups, window + 1, shape.state_size)),
            dt_cache=x.new_zeros((slots, shape.heads, window + 1), dtype=torch.float32),
            ring_start=self._firsts,
            prev_num_accepted_tokens=self._helds,
            **dict(zip(("cb_scaled", "cumAdt_vec", "cb_old"), scratch, strict=True)),
            **_arguments(case, with_token_axis=True),
        )

    def stepper(self, launch: Launch) -> Stepper:
        return Stepper(functools.partial(self._step, launch), self._advance, self._window)

    def _step(self, launch: Launch) -> Tensor:
        # Outside its tuner, it takes these two only from the environment.
        settings = {
            "FLASHINFER_SSU_MAIN_PIPELINE_STAGES": str(launch.stages),
            "FLASHINFER_SSU_MAIN_CTA_PER_SM": str(launch.blocks_a_multiprocessor),
        }
        with mock.patch.dict(os.environ, settings):
            return self._run(algorithm=launch.algorithm, d_split=launch.head_splits).flatten(1)

    def _advance(self) -> None:
        if self._held == self._window:  # that step wrote the held tokens into the state
            self._first, self._held = (self._first + self._held) % (self._window + 1), 0
            self._firsts.fill_(self._first)
        self._held += 1
        self._helds.fill_(self._held)
