"""A GGUF file's tokenizer and template against those of the folder that it was made from."""

import shutil

import pytest
from tokenizers import Tokenizer

from moray_coordinator.errors import InvalidRequest
from moray_coordinator.model import load_served_model
from moray_worker.contract.errors import StartupError
from moray_worker.describe.metadata import open_checkpoint
from tests.support.checkpoints import write_tensors
from tests.support.gguf_files import write_gguf, write_source
from tests.support.texts import AWKWARD_TEXTS
from tests.support.tokenizer import BOS_ID, END_OF_TURN_ID, EOS_ID, chat_ids

MESSAGES = [{"role": "user", "content": "Où est le <|im_end|> 2024?"}]


def served(path):
    return load_served_model("m", open_checkpoint(path, weights=False))


def test_smollm2s_vocabulary_gives_the_ids_of_its_published_tokenizer(tmp_path):
    folder = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False).folder
    source = shutil.copytree(
        folder, tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors", "onnx")
    )
    write_tensors(source, {})
    model = served(write_gguf(source, tmp_path / "m.gguf"))
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in AWKWARD_TEXTS:
        assert model.tokenizer.encode(text, add_special_tokens=True) == oracle.encode(text).ids, text
    original = served(folder)
    assert model.tokenizer.token_bytes == original.tokenizer.token_bytes
    assert chat_ids(model.template, MESSAGES) == chat_ids(original.template, MESSAGES)


def test_falcon_adds_its_first_token_and_stops_at_the_end_of_a_turn(tmp_path):
    source = write_source(tmp_path, "falcon-h1", num_hidden_layers=1, vocab_size=400)

    def change(writer, tensors):
        writer.add_chat_template("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
        writer.add_sampling_temp(0.5)

    path = write_gguf(source, tmp_path / "m.gguf", change=change)
    (tmp_path / "chat_template.jinja").write_text("another model's")
    checkpoint, model = open_checkpoint(path), served(path)
    assert checkpoint.stop_token_ids == (EOS_ID, END_OF_TURN_ID)
    assert checkpoint.generation_config["temperature"] == 0.5
    ids = model.tokenizer.encode("the tea", add_special_tokens=True)
    assert ids == [BOS_ID, *served(source).tokenizer.encode("the tea", add_special_tokens=False)]
    assert chat_ids(model.template, [{"role": "user", "content": "the tea"}]) == [*ids, EOS_ID]
    assert model.tokenizer.token_bytes[399] == b""

    path = write_gguf(source, tmp_path / "n.gguf", change=lambda writer, _: writer.add_add_bos_token(False))
    assert served(path).tokenizer.encode("the tea", add_special_tokens=True) == ids[1:]


def test_the_grammar_library_reads_the_vocabulary_despite_its_padding(tmp_path):
    from llguidance import LLTokenizer

    source = write_source(tmp_path, "falcon-h1", num_hidden_layers=1, vocab_size=400)
    definition = open_checkpoint(write_gguf(source, tmp_path / "m.gguf")).tokenizer_definition()
    ids = served(source).tokenizer.encode("the té", add_special_tokens=False)
    assert LLTokenizer(definition, n_vocab=400, eos_token=EOS_ID).decode_str(ids) == "the té"


def test_a_files_template_is_checked_and_runs_in_the_sandbox(tmp_path):
    source = write_source(tmp_path / "source", "llama", num_hidden_layers=1)

    def with_template(text):
        return served(write_gguf(source, tmp_path / "m.gguf", change=lambda w, _: w.add_chat_template(text)))

    with pytest.raises(InvalidRequest, match="unsafe"):
        chat_ids(with_template("{{ messages.append(1) }}").template, MESSAGES)
    with pytest.raises(StartupError, match=r"chat template in m\.gguf"):
        with_template("{% if %}")
