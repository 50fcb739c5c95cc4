"""The CPU channel between rank 0 and each other rank: plans one way, signs of life the other.

It is a plain TCP connection of length-prefixed int32 arrays. A collective would cost more for each step,
and could not wait idle without a deadline or tell at once which rank has gone.
"""

import contextlib
import hmac
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable

import numpy as np

from moray_worker.contract.errors import StartupError, as_startup_error
from moray_worker.scheduling.plan import Plan

_NUMBER = struct.Struct("<Q")
_DEADLINE_SECONDS = 600.0
_GREETING_SECONDS = 30.0
_REPORT_SECONDS = 0.2


class RankLost(Exception):
    """Another rank died, failed or fell out of step."""


def _receive(connection: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    rest = memoryview(data)
    while rest:
        received = connection.recv_into(rest)
        if not received:
            raise ConnectionError("the connection closed")
        rest = rest[received:]
    return data


def _receive_number(connection: socket.socket) -> int:
    return _NUMBER.unpack(_receive(connection, _NUMBER.size))[0]


def _configure(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(_DEADLINE_SECONDS)
    return connection


def _accept_rank(listener: socket.socket, secret: str) -> socket.socket:
    """The next connection that opens with the secret. Others, such as a port scan's, are dropped."""
    while True:
        connection = listener.accept()[0]
        connection.settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError):
            if hmac.compare_digest(_receive(connection, len(secret)), secret.encode()):
                return _configure(connection)
        connection.close()


class Followers:
    """Rank 0's end. It waits for ranks 1 to `size - 1`, which connect once they are ready."""

    def __init__(self, listener: socket.socket, size: int, secret: str = "") -> None:
        self._connections: dict[int, socket.socket] = {}
        with listener:
            listener.settimeout(_DEADLINE_SECONDS)
            with as_startup_error(OSError, saying="the other ranks did not become ready"):
                for _ in range(1, size):
                    connection = _accept_rank(listener, secret)
                    self._connections[_receive_number(connection)] = connection
        if sorted(self._connections) != list(range(1, size)):
            raise StartupError("something other than the replica's ranks connected to rank 0")
        self.finished_steps = dict.fromkeys(range(1, size), 0)
        self.last_heard = dict.fromkeys(range(1, size), time.monotonic())

    def watch(self, on_loss: Callable[[str], None]) -> None:
        """Follows the ranks on a thread of its own, since the engine's may be stuck in a collective."""
        if self._connections:
            threading.Thread(target=self._listen, args=(on_loss,), name="followers", daemon=True).start()

    def publish(self, plan: Plan) -> None:
        if not self._connections:
            return
        frame = _NUMBER.pack(plan.words.nbytes) + plan.words.tobytes()
        for rank, connection in self._connections.items():
            try:
                connection.sendall(frame)
            except OSError as error:
                raise RankLost(f"rank {rank} has stopped") from error

    def close(self) -> None:
        for connection in self._connections.values():
            _shut_down(connection)

    def _listen(self, on_loss: Callable[[str], None]) -> None:
        with selectors.DefaultSelector() as selector:
            for rank, connection in self._connections.items():
                selector.register(connection, selectors.EVENT_READ, rank)
            while True:
                for key, _ in selector.select():
                    try:
                        self.finished_steps[key.data] = _receive_number(self._connections[key.data])
                    except OSError:
                        on_loss(f"rank {key.data} has stopped")
                        return
                    self.last_heard[key.data] = time.monotonic()


class Leader:
    """Another rank's end. A thread reports `finished_steps` to rank 0, busy or idle."""

    def __init__(self, address: tuple[str, int], rank: int, secret: str = "") -> None:
        self.finished_steps = 0
        self._received = 0
        self._connection = _configure(socket.create_connection(address, _DEADLINE_SECONDS))
        self._connection.sendall(secret.encode() + _NUMBER.pack(rank))
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._connection, selectors.EVENT_READ)
        threading.Thread(target=self._report, name="leader", daemon=True).start()

    def next_plan(self) -> Plan | None:
        """None after a short wait in which no plan came."""
        if not self._selector.select(_REPORT_SECONDS):
            return None
        try:
            frame = _receive(self._connection, _receive_number(self._connection))
        except OSError as error:
            raise RankLost("rank 0 has stopped") from error
        plan = Plan(np.frombuffer(frame, dtype=np.int32))
        if not plan.follows(self._received):
            raise RankLost(f"plan {plan.number} came after plan {self._received}")
        self._received += 1
        return plan

    def close(self) -> None:
        _shut_down(self._connection)

    def _report(self) -> None:
        with contextlib.suppress(OSError):  # next_plan reports the loss.
            while True:
                self._connection.sendall(_NUMBER.pack(self.finished_steps))
                time.sleep(_REPORT_SECONDS)


def _shut_down(connection: socket.socket) -> None:
    # Unlike close, this wakes a thread that is waiting on the socket.
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
