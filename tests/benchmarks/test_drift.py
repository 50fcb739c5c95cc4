import json

import pytest

from benchmarks.drift import KINDS, drift
from tests.kernels.inputs import CPU


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_drifts_by_what_its_state_type_rounds_away(kind, capsys):
    drift(kind, steps=16, device=CPU)
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    bounds = {"float32": (0, 1e-5), "float16": (1e-4, 3e-3), "bfloat16": (1e-3, 3e-2)}
    assert {row["state"].split()[0] for row in rows} == set(bounds)
    for row in rows:
        least, most = bounds[row["state"].split()[0]]
        assert least < float(row["error"]) < most, row
