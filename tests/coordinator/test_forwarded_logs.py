import subprocess
import sys

# In a process of its own, since Ray reads its environment when it is imported. It starts no Ray.
FORWARD_TWO_LINES = """
from types import SimpleNamespace
import ray
from moray_coordinator.cluster.ray_internals import take_back_output

take_back_output()
writes = []
log = SimpleNamespace(write=writes.append, flush=lambda: None)
ray._private.worker.print_worker_logs({"lines": ["one", "two"], "pid": 1}, log, ignore_prefix=True)
print(writes)
"""


def test_a_ranks_line_is_one_write_so_that_no_other_can_cut_into_it():
    printed = subprocess.check_output([sys.executable, "-c", FORWARD_TWO_LINES], text=True)
    assert printed.strip() == repr(["one\n", "two\n"])
