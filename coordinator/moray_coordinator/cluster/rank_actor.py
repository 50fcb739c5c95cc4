"""What Ray runs in each rank's process."""

import os
from typing import Any

from moray_coordinator.cluster.quiet_ray import REAL_HOME


class RankActor:
    """Sets the process's environment before anything reads it, then hands every call to the worker."""

    def __init__(self, environment: dict[str, str], neighbours: int, *arguments: Any, **options: Any) -> None:
        """`neighbours` is how many ranks may share this node's cores."""
        import ray

        threads = max(1, len(os.sched_getaffinity(0)) // neighbours)
        os.environ["OMP_NUM_THREADS"] = str(min(threads, 8) if ray.get_gpu_ids() else threads)
        os.environ.update(environment)
        # Ray can be told not to mask the cards, and every rank would then take the first.
        gpus = os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
        if home := os.environ.get(REAL_HOME):
            os.environ["HOME"] = home
        os.dup2(2, 1)  # Ray forwards both streams, and the coordinator's standard output is for results.
        from moray_worker.entry import Rank

        node = ray.util.get_node_ip_address()
        self._place = node, os.getpid(), gpus
        self._rank = Rank(*arguments, host=node, **options)

    def call(self, method: str, *arguments: Any) -> Any:
        return self._place if method == "place" else getattr(self._rank, method)(*arguments)
