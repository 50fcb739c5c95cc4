import pytest

from moray_worker.describe.metadata import open_checkpoint
from tests.coordinator.harness import SMOLLM2, Harness
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def smollm2():
    return open_checkpoint(SMOLLM2, weights=False)


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "tiny", "llama")


@pytest.fixture
def server(folder):
    with Harness(folder) as harness:
        yield harness
