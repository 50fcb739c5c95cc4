import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), "nemotron-h", max_position_embeddings=65536)


@pytest.fixture(scope="session")
def check_greedy(folder):
    """Fails unless each token is transformers' likeliest, or within rounding of it."""
    from tests.support.oracle import Oracle

    oracle = Oracle(folder)

    def check(prompt, tokens, count):
        assert len(tokens) == count
        rows = oracle.logprobs([*prompt, *tokens])[len(prompt) - 1 : -1]
        assert (rows.max(-1).values - rows[range(count), tokens]).max() < 2e-4

    return check
