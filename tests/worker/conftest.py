import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread_for_each_rank():
    """On tiny tensors, ranks that each spin several threads run many times slower."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
