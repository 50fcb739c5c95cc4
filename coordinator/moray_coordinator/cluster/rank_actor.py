"""What Ray runs in each rank's process."""

import os
from typing import Any


class RankActor:
    """Sets the process's environment before anything reads it, then hands every call to the worker."""

    def __init__(self, environment: dict[str, str], *arguments: Any, **options: Any) -> None:
        os.environ.update(environment)
        os.dup2(2, 1)  # Ray forwards both streams, and the coordinator's standard output is for results.
        from moray_worker.entry import Rank

        self._rank = Rank(*arguments, **options)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._rank, method)(*arguments)
