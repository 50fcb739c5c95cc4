"""One measured case."""

from dataclasses import dataclass, field
from typing import Any

PeerResult = float | str
"""Microseconds, or why there are none."""


@dataclass(frozen=True, kw_only=True)
class Cell:
    op: str
    model: str
    sizes: dict[str, int | str]
    """What sets this case apart from the operation's others on this model."""
    moray_us: float
    floor_us: float
    error: float
    """The largest relative error of Moray's results against the reference."""
    peers: dict[str, PeerResult]
    variants: dict[str, float] = field(default_factory=dict)
    """Moray's other times for this case."""

    @property
    def case(self) -> str:
        return " ".join(f"{name}={size}" for name, size in self.sizes.items())

    def best_peer_us(self, prefix: str = "") -> float | None:
        """Among the peers whose names begin with `prefix`."""
        results = (result for name, result in self.peers.items() if name.startswith(prefix))
        return min((result for result in results if not isinstance(result, str)), default=None)

    def ratio(self, variant: str | None = None, prefix: str = "") -> float | None:
        """How many times faster Moray is than the best of those peers."""
        peer_us = self.best_peer_us(prefix)
        return None if peer_us is None else peer_us / (self.variants[variant] if variant else self.moray_us)

    def as_json(self) -> dict[str, Any]:
        ratio = self.ratio()
        return {
            "op": self.op,
            "model": self.model,
            "case": self.case,
            "moray_us": self.moray_us,
            "peer_us": self.best_peer_us(),
            "floor_us": round(self.floor_us, 2),
            "ratio": None if ratio is None else round(ratio, 3),
            **self.sizes,
            "variants_us": self.variants,
            "peers_us": {name: us for name, us in self.peers.items() if not isinstance(us, str)},
            "peers_absent": {name: why for name, why in self.peers.items() if isinstance(why, str)},
            "error": float(f"{self.error:.2g}"),
        }
