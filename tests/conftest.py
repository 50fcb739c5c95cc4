import os

import pytest

# On a busy machine, torch's threads spin while they wait for each other, which slows tiny models tenfold.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not needing_gpu:
        return
    import torch

    if not torch.cuda.is_available():
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
