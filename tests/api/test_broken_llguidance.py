"""A grammar's process that cannot start is the server's fault, and not the grammar's."""

import asyncio
from contextlib import contextmanager

import pytest

from moray_coordinator.errors import GenerationFailed
from moray_coordinator.generation.grammar import GrammarWriter
from moray_coordinator.text.grammar import Constraint
from moray_worker.contract.request import Reason, Request
from moray_worker.contract.settings import EngineSettings
from moray_worker.startup.start import start_engine
from tests.support.checkpoints import write_checkpoint
from tests.worker.execution.adjusting import STOPS, grammars_for
from tests.worker.execution.driving import generate


@contextmanager
def broken_llguidance(folder):
    """For the processes that start meanwhile."""
    (folder / "llguidance.py").write_text("raise ImportError('a damaged wheel')")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield


def test_the_coordinator_does_not_blame_the_grammar(tmp_path, capfd):
    writing = GrammarWriter().write("regex", Constraint("regex", "a+", "regex"), None, None, [1])
    with broken_llguidance(tmp_path), pytest.raises(GenerationFailed, match="process that checks grammars"):
        asyncio.run(writing)
    assert "a damaged wheel" in capfd.readouterr().err


def test_a_rank_does_not_blame_the_grammar(tmp_path):
    folder = write_checkpoint(tmp_path, "llama")
    engine = start_engine(EngineSettings(model=str(folder), device="cpu", max_num_seqs=2, max_model_len=64))
    request = Request(0, [5, 6], 9, stop_token_ids=STOPS, grammar='start: "a"')
    with broken_llguidance(tmp_path):
        grammars = grammars_for(engine, folder)
        [failed] = generate(engine, [request], grammars=grammars)
    assert failed.ending.reason is Reason.FAILED and "process that makes masks" in failed.ending.message
