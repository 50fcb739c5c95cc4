import gc

import pytest


@pytest.fixture(autouse=True, scope="session")
def quick_collections():
    """An engine's start collects garbage several times, and need not walk all the imported modules."""
    gc.freeze()


@pytest.fixture(autouse=True)
def release_earlier_models():
    gc.collect()
