import json
import shutil

import pytest

from moray_worker.describe.metadata import open_checkpoint
from tests.support.gguf_files import write_gguf, write_source


@pytest.fixture(scope="session")
def smollm2_folder():
    return open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder


@pytest.fixture(scope="session")
def models(tmp_path_factory, smollm2_folder):
    """Unquantised files. The tiny models borrow SmolLM2's vocabulary, for the sake of its real merges."""
    folder = tmp_path_factory.mktemp("gguf")
    vocab_size = json.loads((smollm2_folder / "config.json").read_text())["vocab_size"]
    falcon = write_source(folder / "falcon", "falcon-h1", vocab_size=vocab_size, mamba_d_state=256)
    shutil.copyfile(smollm2_folder / "tokenizer.json", falcon / "tokenizer.json")
    qwens = {name: write_source(folder / name, name, vocab_size=vocab_size) for name in ("qwen", "qwen-moe")}
    for source in qwens.values():
        shutil.copyfile(smollm2_folder / "tokenizer.json", source / "tokenizer.json")
    yield {
        **{name: write_gguf(source, folder / f"{name}.gguf", "F32") for name, source in qwens.items()},
        "smollm2": write_gguf(smollm2_folder, folder / "smollm2.gguf", "BF16"),
        "falcon-h1": write_gguf(falcon, folder / "falcon-h1.gguf", "F32"),
        "falcon-h1 source": falcon,
    }
    shutil.rmtree(folder)
