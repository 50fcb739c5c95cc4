"""The ranks of one replica, and the operations that they perform together."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import reduce
from typing import Any, Protocol

import psutil
import torch
import torch.distributed as dist

from moray_kernels import Operations
from moray_worker.contract.errors import StartupError

DEFAULT_TIMEOUT_SECONDS = 600.0


class Exchange(Protocol):
    """A faster way to `Group.add_rms_norm`, for up to `most_tokens`. The kernels' `PeerExchange` is one."""

    most_tokens: int
    patience_seconds: float
    traps: bool

    def add_rms_norm(
        self, term: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor]: ...


class Group:
    """`Group()` is a lone rank, whose collectives cost nothing; `join_group` makes larger ones.

    CPU tensors travel over gloo and GPU tensors over NCCL, on the current stream, so that a CUDA graph
    can capture them. A wait that passes its deadline, or loses a peer, raises RuntimeError.
    """

    def __init__(
        self, rank: int = 0, size: int = 1, gloo: Any = None, nccl_store: dist.Store | None = None
    ) -> None:
        self.rank = rank
        self.size = size
        self.exchange: Exchange | None = None
        """The start sets it, alike on every rank."""
        self.held_graph: torch.cuda.CUDAGraph | None = None
        """From the all-reduce's trial. By its source, NCCL stops keeping its network work in order once its
        last graph is freed, and the ranks can then wait for each other for ever."""
        self._is_alone = False
        self._gloo = gloo
        self._nccl_store = nccl_store

    @property
    def all_reduce_method(self) -> str:
        if self.exchange:
            return f"peer memory up to {self.exchange.most_tokens} tokens"
        return "gloo" if self._nccl_store is None else "NCCL"

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> torch.Tensor:
        """Replace a contiguous tensor by its `sum`, `min` or `max` over the ranks, and return it."""
        if self.size > 1 and not self._is_alone:
            reduction = getattr(dist.ReduceOp, op.upper())
            if tensor.is_cuda:
                dist.all_reduce(tensor, reduction)
            else:
                self._gloo.allreduce(tensor, reduction).wait()
        return tensor

    def sum(self, term: torch.Tensor, *, in_order: bool) -> torch.Tensor:
        """It may overwrite `term`. `in_order` adds as an exchange does; NCCL's order follows the size."""
        if not in_order or self.size <= 2 or self._is_alone:
            return self.all_reduce(term)
        first, *others = self.all_gather(term)
        return reduce(torch.Tensor.add_, others, first.float()).to(term.dtype)

    def add_rms_norm(
        self,
        operations: Operations,
        update: torch.Tensor,
        residual: torch.Tensor | None,
        weight: torch.Tensor,
        epsilon: float,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As `Operations.add_rms_norm`. With a residual, `update` is this rank's term of a sum over all."""
        if residual is not None and not self._is_alone:
            if self.exchange and len(update) <= self.exchange.most_tokens:
                return self.exchange.add_rms_norm(update, residual, weight, epsilon)
            update = self.sum(update, in_order=operations.options.batch_invariant)
        return operations.add_rms_norm(update, residual, weight, epsilon)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked in a new first dimension."""
        if self.size == 1:
            return tensor.unsqueeze(0)
        gathered = tensor.new_empty((self.size, *tensor.shape))
        if tensor.is_cuda:
            dist.all_gather_into_tensor(gathered.view(-1), tensor.contiguous().view(-1))
        else:
            self._gloo.allgather([list(gathered.unbind())], [tensor.contiguous()]).wait()
        return gathered

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Fill a contiguous tensor with rank 0's, and return it."""
        if self.size > 1:
            if tensor.is_cuda:
                dist.broadcast(tensor, 0)
            else:
                self._gloo.broadcast(tensor, 0).wait()
        return tensor

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1, device="cpu"))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Sums keep to this rank's own term, so that it can time its blocks while the others time theirs."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    @contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        """Shortens the waits of whatever meets the other ranks through NCCL's store."""
        store = self._nccl_store
        assert store is not None
        usual = store.timeout  # type: ignore[attr-defined]  # torch's stubs lack it.
        store.set_timeout(timedelta(seconds=seconds))
        try:
            yield
        finally:
            store.set_timeout(usual)


def join_group(
    rank: int,
    size: int,
    address: tuple[str, int],
    device: torch.device,
    *,
    listener: socket.socket | None = None,
    host: str = "127.0.0.1",
    file: str | None = None,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
) -> Group:
    """Meet the other ranks at `address`, where rank 0's `listener` is bound; the group takes it over.

    TCPStore's own socket would listen on every address. `host` is this rank's own address, the only one
    that gloo listens on. Ranks on one host can meet through a new `file` instead, since TCPStore asks DNS
    for the name of its peer, even on loopback.
    """
    if listener is not None and (size == 1 or file):
        listener.close()
    if size == 1:
        return Group()
    if (rank == 0) != (listener is not None):
        raise ValueError("rank 0, and no other, passes the listener")
    timeout = timedelta(seconds=timeout_seconds)
    try:
        store: dist.Store
        if file:
            store = dist.FileStore(file, size)
            store.set_timeout(timeout)
        else:
            descriptor = listener.detach() if listener else None
            store = dist.TCPStore(*address, size, rank == 0, timeout, master_listen_fd=descriptor)
        gloo = _connect_gloo(dist.PrefixStore("gloo", store), rank, size, host, timeout)
        nccl_store = dist.PrefixStore("nccl", store) if device.type == "cuda" else None
        if nccl_store is not None:
            _connect_nccl(nccl_store, rank, size, host, timeout, device)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"rank {rank} of {size} could not join the others: {reason}") from error
    return Group(rank, size, gloo, nccl_store)


def _connect_gloo(store: dist.Store, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._devices = [backend.create_device(hostname=host)]
    options._timeout = timeout
    return backend(store, rank, size, options)


def interface_of(host: str) -> str | None:
    address = socket.gethostbyname(host)
    if ipaddress.ip_address(address).is_loopback:
        return "lo"
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces if any(each.address == address for each in held)), None)


def _connect_nccl(
    store: dist.Store, rank: int, size: int, host: str, timeout: timedelta, device: torch.device
) -> None:
    if interface := interface_of(host):  # NCCL's own guess may be one that the other nodes cannot reach.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # With no =, eth1 means eth10 too.
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # Its monitor would listen on a fixed port.
    if device.index is not None:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size, timeout=timeout)
    # NCCL connects on first use, which must come before any graph capture and any sizing of free memory.
    dist.all_reduce(torch.zeros(1, device=device))
    torch.cuda.synchronize(device)
