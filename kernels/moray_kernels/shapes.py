"""The sizes that a backend may be unable to run. They follow from a config, so it can refuse them early."""

from dataclasses import dataclass

from moray_kernels.caches import CacheShape


@dataclass(frozen=True)
class ProductShape:
    rows: int
    depth: int


@dataclass(frozen=True)
class NormShape:
    width: int


@dataclass(frozen=True)
class ExpertsShape:
    """As in `Routing`."""

    routed: int
    top_k: int
    shared: int = 0


Shape = CacheShape | ProductShape | NormShape | ExpertsShape
