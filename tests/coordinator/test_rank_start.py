"""What a rank's start takes from its host, and says of it."""

import os
import sys
from types import SimpleNamespace

from moray_coordinator.cluster.rank_actor import RankActor
from moray_worker.contract.errors import with_full_disks


def test_a_rank_sees_only_the_card_that_ray_gave_it_even_if_ray_masked_none(monkeypatch):
    util = SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1")
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get_gpu_ids=lambda: ["5"], util=util))
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "4,5"})
    monkeypatch.setattr(os, "dup2", lambda *descriptors: None)
    seen = []
    monkeypatch.setattr(
        "moray_worker.entry.Rank", lambda host: seen.append(os.environ["CUDA_VISIBLE_DEVICES"])
    )
    RankActor({}, 1)
    assert seen == ["5"]


def test_a_full_disk_is_named(monkeypatch, tmp_path):
    def usage(folder):
        return SimpleNamespace(total=2**40, free=0 if folder == str(tmp_path) else 2**39)

    monkeypatch.setattr("shutil.disk_usage", usage)
    assert with_full_disks("rank 0 died") == "rank 0 died"
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert with_full_disks("rank 0 died") == f"the disk that holds {tmp_path} is full, and rank 0 died"
