import gc

import pytest


@pytest.fixture(autouse=True)
def release_earlier_models():
    gc.collect()
