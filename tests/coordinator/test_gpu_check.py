import asyncio
import os
from contextlib import nullcontext
from pathlib import Path

import pytest

from moray_coordinator import server
from moray_coordinator.cluster import gpu_check, placement
from moray_coordinator.settings import ServerSettings
from moray_worker.contract.errors import StartupError
from tests.support.checkpoints import write_checkpoint


def test_a_host_that_cannot_run_its_gpu_is_refused_before_the_weights_are_fetched(tmp_path, monkeypatch):
    async def cuda(_):
        return "cuda"

    def fetch(*_):
        pytest.fail("the weights were fetched")

    async def start():
        settings = ServerSettings(model=str(write_checkpoint(tmp_path, "llama")), port=0, grpc_port=0)
        async with server.running_server(settings):
            pass

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # So that a working host is refused too.
    monkeypatch.setattr(gpu_check, "_DRIVER_FILES", [Path(os.devnull)])
    monkeypatch.setattr(server, "private_ray", lambda *_: nullcontext())
    monkeypatch.setattr(server, "fix_version", fetch)
    monkeypatch.setattr(placement, "choose_device", cuda)
    with pytest.raises(StartupError, match=r"no NVIDIA driver|built without CUDA|offers no GPU"):
        asyncio.run(start())
