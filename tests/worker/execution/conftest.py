import functools
from types import SimpleNamespace

import pytest
import torch

from moray_worker.contract.settings import EngineSettings
from moray_worker.startup.start import start_engine
from tests.support.checkpoints import FAMILIES, MORE_FAMILIES, write_checkpoint
from tests.support.oracle import Oracle


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """On a busy machine, threads that spin for each other make tiny models ten times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    @functools.cache
    def load(name):
        folder = write_checkpoint(tmp_path_factory.mktemp(name), name)
        settings = EngineSettings(
            model=str(folder), device="cpu", max_num_seqs=4, max_model_len=320, max_num_batched_tokens=1024
        )
        return SimpleNamespace(settings=settings, engine=start_engine(settings), oracle=Oracle(folder))

    return load


@pytest.fixture(params=[*FAMILIES, *MORE_FAMILIES])
def family(tiny, request):
    return tiny(request.param)


@pytest.fixture
def hybrid(tiny):
    return tiny("falcon-h1")
