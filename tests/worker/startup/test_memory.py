import sys

import pytest

from moray_worker.startup.memory import _available_container_bytes


@pytest.mark.parametrize(("limit", "room"), [("9000", 6500), ("2000", 0), ("max", sys.maxsize)])
def test_a_containers_room_is_its_limit_less_what_cannot_be_reclaimed(tmp_path, limit, room):
    assert _available_container_bytes(tmp_path) == sys.maxsize
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 2000\nfile 6000\nshmem 500\n")
    assert _available_container_bytes(tmp_path) == room
