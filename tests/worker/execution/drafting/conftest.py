import functools

import pytest

from moray_worker.startup.start import start_engine
from tests.worker.execution.drafting.speculating import always, speculative


@pytest.fixture(scope="package")
def with_ngram(tiny):
    """A family's tiny checkpoint, started with `ngram`."""
    return functools.cache(lambda name: start_engine(speculative(tiny(name).settings, always("ngram"))))
