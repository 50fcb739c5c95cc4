"""How the benchmarks print a result."""

import json


def report(**row: object) -> None:
    print(json.dumps(row), flush=True)
