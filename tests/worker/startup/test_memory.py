import sys
from types import SimpleNamespace

import pytest
import torch

from moray_worker.startup import memory
from moray_worker.startup.memory import _available_container_bytes


@pytest.mark.parametrize(("limit", "room"), [("9000", 6500), ("2000", 0), ("max", sys.maxsize)])
def test_a_containers_room_is_its_limit_less_what_cannot_be_reclaimed(tmp_path, limit, room):
    assert _available_container_bytes(tmp_path) == sys.maxsize
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 2000\nfile 6000\nshmem 500\n")
    assert _available_container_bytes(tmp_path) == room


@pytest.mark.parametrize(("is_integrated", "free"), [(0, 10), (1, 90)])
def test_cached_files_are_free_on_a_card_that_shares_the_hosts_memory(monkeypatch, is_integrated, free):
    card = SimpleNamespace(is_integrated=is_integrated)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10, 128))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=90))
    assert memory._free_gpu_bytes() == free
