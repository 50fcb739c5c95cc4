"""One place in the fleet, which outlives the processes that fill it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from moray_coordinator.replicas.link import ReplicaLink
from moray_coordinator.replicas.version import Version
from moray_worker.contract.errors import StartupError

State = Literal["waiting", "starting", "ready", "restarting", "draining"]


class RankPlace(NamedTuple):
    node: str
    pid: int
    gpu: str  # Its index on the node, or empty.


@dataclass(eq=False)
class Replica:
    number: int
    version: Version
    state: State = "starting"
    detail: str = "starting"  # The phase of a start, what it waits for, or why it was lost.
    fraction: float | None = None
    restarts: int = 0
    failed_to_start: bool = False  # At its last try.
    was_given_room: bool = False
    ranks: list[RankPlace] = field(default_factory=list)
    link: ReplicaLink | None = None

    def report(self, state: State, detail: str = "", fraction: float | None = None) -> None:
        self.state, self.detail, self.fraction = state, detail, fraction


def check_cards(cards: Sequence[str | None]) -> None:
    """Each rank routes for itself, and unlike cards round differently."""
    if len(set(cards)) > 1:
        listed = ", ".join(f"rank {index} has {card}" for index, card in enumerate(cards))
        raise StartupError(
            f"a replica's cards must be alike, or its ranks could choose different experts, but {listed}; "
            "offer cards of one kind, with CUDA_VISIBLE_DEVICES"
        )
