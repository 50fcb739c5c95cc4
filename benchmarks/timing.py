"""For scripts that time kernels as `moray bench kernels` does."""

import json

from moray.bench.kernels.timing import microseconds as microseconds


def report(**row: object) -> None:
    print(json.dumps(row), flush=True)
