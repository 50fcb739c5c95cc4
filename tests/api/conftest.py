import pytest
import torch

from tests.api.formats import write_harmony, write_thinker
from tests.api.servers import engine_server, scripted_server
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def _server_fixture(write, start):
    @pytest.fixture(scope="package")
    def fixture(tmp_path_factory):
        with start(write(tmp_path_factory.mktemp("model") / "tiny")) as server:
            yield server

    return fixture


def _write_llama(folder):
    return write_checkpoint(folder, "llama")


# Replicas that repeat the prompt, or say what the test tells them to.
plain = _server_fixture(_write_llama, lambda folder: scripted_server(folder, max_model_len=2**18))
harmony = _server_fixture(write_harmony, scripted_server)
thinker = _server_fixture(write_thinker, scripted_server)
# Real engines, with random weights.
real = _server_fixture(_write_llama, engine_server)
real_harmony = _server_fixture(write_harmony, engine_server)
real_thinker = _server_fixture(write_thinker, engine_server)
