"""Chooses how the ranks add their terms: over peer memory, where that proves right and faster, or by NCCL.

Every rank takes each step together, and decides from figures that all share.
"""

from collections.abc import Callable
from functools import partial

import structlog
import torch
from torch import Tensor

from moray_kernels import Operations
from moray_kernels.cuda.capture import capture
from moray_worker.layers.collectives import Exchange, Group
from moray_worker.startup.peer_memory import Unusable, connect, on_every_rank

log = structlog.get_logger()

_SIZES = 1, 8, 32, 128, 256, 512, 1024
_INBOX_TOKENS = 2048  # From all ranks together. Each sends to every other, so more ranks lose to NCCL sooner.
_CHECK_SECONDS = 10.0
_CHAINED, _REPLAYS = 8, 3
_EPSILON = 1e-5


def choose_all_reduce(group: Group, operations: Operations, width: int) -> None:
    """Gives `group` its exchange, or leaves it without."""
    sizes = [size for size in _SIZES if size * group.size <= _INBOX_TOKENS]
    try:
        exchange = connect(group, operations, sizes[-1], width)
        trial = _Trial(group, operations, exchange, width)
        trial.check(sizes[-1])
    except Unusable as cause:
        log.info("the all-reduce is NCCL's", cause=str(cause))
        return
    times = {size: trial.microseconds(size) for size in sizes}
    exchange.most_tokens = 0
    for size, (over_peer_memory, by_nccl) in times.items():
        if over_peer_memory >= by_nccl:
            break
        group.exchange, exchange.most_tokens = exchange, size
    if group.rank == 0:
        figures = {str(size): f"{own:.1f} against {nccl:.1f}" for size, (own, nccl) in times.items()}
        log.info("timed the all-reduce", chosen=group.all_reduce_method, peer_memory_against_nccl_us=figures)


class _Trial:
    def __init__(self, group: Group, operations: Operations, exchange: Exchange, width: int) -> None:
        self._group, self._operations, self._exchange, self._width = group, operations, exchange, width
        self._weight = 1 + self._numbers(1, seed=0)[0].float() / 4

    def check(self, most_tokens: int) -> None:
        """It must give NCCL's very bits, from both of an inbox's places, and when they are used again."""
        exchange, group = self._exchange, self._group
        usual = exchange.patience_seconds, exchange.traps
        # A dead link must not end the start.
        exchange.patience_seconds, exchange.traps = _CHECK_SECONDS, False
        for turn, tokens in enumerate((1, most_tokens, most_tokens, 3, most_tokens)):
            term = self._numbers(tokens, seed=(1 + turn) * 1000 + 1 + group.rank)
            residual = self._numbers(tokens, seed=(1 + turn) * 1000)
            expected = group.add_rms_norm(
                self._operations, term.clone(), residual.clone(), self._weight, _EPSILON
            )
            on_every_rank(group, "the check against NCCL", partial(self._compare, term, residual, expected))
        exchange.patience_seconds, exchange.traps = usual

    def microseconds(self, tokens: int) -> list[float]:
        """Over peer memory and by NCCL, each with its norm, on the slowest rank."""
        group = self._group
        inputs = self._numbers(tokens, seed=1), self._numbers(tokens, seed=2), self._weight, _EPSILON
        own, _ = time_in_graph(partial(self._exchange.add_rms_norm, *inputs))
        by_nccl, graph = time_in_graph(partial(group.add_rms_norm, self._operations, *inputs))
        group.held_graph = group.held_graph or graph
        return (1e6 * group.all_reduce(torch.tensor([own, by_nccl], device="cpu"), "max")).tolist()

    def _compare(self, term: Tensor, residual: Tensor, expected: tuple[Tensor, Tensor]) -> None:
        actual = self._exchange.add_rms_norm(term, residual, self._weight, _EPSILON)
        if not all(map(torch.equal, actual, expected)):
            raise ValueError(f"the results differ at {len(term)} tokens")

    def _numbers(self, tokens: int, seed: int) -> Tensor:
        """So coarse that bfloat16 adds them exactly, in whatever order."""
        device = self._operations.device
        generator = torch.Generator(device).manual_seed(seed)
        eighths = torch.randint(-15, 16, (tokens, self._width), generator=generator, device=device)
        return eighths.to(self._operations.options.dtype) / 8


def time_in_graph(call: Callable[[], object]) -> tuple[float, torch.cuda.CUDAGraph]:
    """A call's seconds, and the graph that timed it."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(1 + _REPLAYS)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        call()  # NCCL sets itself up for a stream or a size on first use, as no capture may.
        with capture() as graph:
            for _ in range(_CHAINED):
                call()
        for mark in marks:  # The first replay also brings the ranks into step.
            graph.replay()
            mark.record()
    torch.cuda.synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / 1000 / _CHAINED, graph
