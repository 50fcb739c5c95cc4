import subprocess
import sys

import pytest

from tests.end_to_end.hosts import ROOT
from tests.end_to_end.soak.clients import Case
from tests.end_to_end.soak.verdicts import check_flat_memory, check_near_tie
from tests.support.oracle import Oracle


def test_a_minute_of_load_and_faults_loses_nothing(tmp_path):
    # In a process of its own, since grpc.aio keeps waking every event loop that has used it.
    command = [sys.executable, "-m", "tests.end_to_end.soak", "--seconds=60", f"--log={tmp_path / 'log'}"]
    assert subprocess.run(command, cwd=ROOT).returncode == 0, (tmp_path / "log").read_text()[-5000:]


def test_the_soaks_verdicts_can_fail(folder):
    oracle, case = Oracle(folder), Case((7, 8), 2, 0.9, 1, None)
    for tokens, cause in (([9, 11], "differs at token 1"), ([9], "gave 1 tokens")):
        with pytest.raises(AssertionError, match=cause):
            check_near_tie(oracle, case, [9, 10], tokens)
    with pytest.raises(AssertionError, match="grew"):
        check_flat_memory({"coordinator": list(range(200, 260))})
