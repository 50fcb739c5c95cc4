"""What a rank tells the process that started it."""

import socket
from dataclasses import dataclass, field, replace

Listeners = tuple[socket.socket, socket.socket]  # Rank 0's: the store's and the plans'.


@dataclass(frozen=True)
class Rendezvous:
    """Where the other ranks find rank 0."""

    host: str
    store_port: int
    plan_port: int
    secret: str = field(default="", repr=False)  # Rank 0 obeys only those who know it.
    store_file: str | None = None  # Ranks on one host meet through this, and not on `store_port`.


@dataclass(frozen=True)
class RankStatus:
    phase: str = "starting"  # For people: "loading weights", "capturing graphs" and so on.
    fraction: float | None = None  # Of the phase, where it is known.
    card: str | None = None  # Set once the rank has the model's files, and can join the others.
    ready: bool = False
    address: str | None = None  # The replica's gRPC service; rank 0 only, once ready.
    error: str | None = None  # One line. The rank has stopped for good.


class Reporter:
    """Holds a rank's latest status. The first error stays, since later ones follow from it."""

    def __init__(self) -> None:
        self._status = RankStatus()
        self._error: str | None = None

    @property
    def status(self) -> RankStatus:
        return replace(self._status, ready=False, error=self._error) if self._error else self._status

    def progress(self, phase: str, fraction: float | None = None) -> None:
        self._status = RankStatus(phase, fraction, self._status.card)

    def prepared(self, card: str) -> None:
        self._status = RankStatus("waiting for the other ranks", card=card)

    def ready(self, address: str | None = None) -> None:
        self._status = RankStatus("ready", card=self._status.card, ready=True, address=address)

    def fail(self, message: str) -> None:
        self._error = self._error or message.strip().partition("\n")[0]
