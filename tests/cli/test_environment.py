"""Settings as people really save and spell them."""

import os

import pytest

from moray.cli.environment import load_environment
from moray_coordinator.settings import load_settings
from moray_worker.contract.errors import StartupError
from tests.cli.running import run_moray

SAVED = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "trailing blanks": lambda text: text.replace("\n", " \t \n").encode() + b"\n\n ",
    "UTF-16, with all of these": lambda text: text.replace("\n", "\t \r\n").encode("utf-16"),
}


@pytest.fixture(autouse=True)
def own_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith("MORAY_")})


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_both_files_read_the_same_however_they_were_saved(tmp_path, save):
    variables = "MORAY_MODEL=my $HOME é\n# A note\nexport MORAY_DTYPE='float32'\nOTHER=1\nMORAY_GRPC_PORT=1\n"
    (tmp_path / ".env").write_bytes(save(variables))
    (tmp_path / "moray.yaml").write_bytes(save("device: cpu\ndtype: bfloat16\nmax-num-seqs: 3\n"))
    os.environ["MORAY_GRPC_PORT"] = "2"
    load_environment()
    settings = load_settings({}, tmp_path / "moray.yaml")
    given = {"model": "my $HOME é", "dtype": "float32", "grpc_port": 2, "device": "cpu", "max_num_seqs": 3}
    assert settings.model_dump(exclude_unset=True) == given
    assert "OTHER" not in os.environ


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "MORAY_MAX_NUM_SEQ=4",
            r"\.env has the unknown setting MORAY_MAX_NUM_SEQ; did you mean MORAY_MAX_NUM_SEQS\?",
        ),
        ("MORAY_KERNEL_CASHE=x", "did you mean MORAY_KERNEL_CACHE"),
        ("MORAY_DTYPE float32", "MORAY_DTYPE.* is not NAME=value"),
        ('MORAY_MODEL="open', "MORAY_MODEL.* is not NAME=value"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / ".env").write_text(line + "\n")
    with pytest.raises(StartupError, match=message):
        load_environment()


def test_a_misspelt_variable_is_refused_but_those_of_kubernetes_are_not():
    for name in "SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_GRPC", "PORT_8000_TCP", "GRPC_PORT_50051_TCP":
        os.environ[f"MORAY_{name}"] = "1"
    load_environment()
    os.environ["MORAY_TENSOR_PARALEL_SIZE"] = "2"
    with pytest.raises(StartupError, match="did you mean MORAY_TENSOR_PARALLEL_SIZE"):
        load_environment()


def test_the_command_reads_the_file_and_names_the_nearest_flag(tmp_path):
    (tmp_path / ".env").write_text("MORAY_MODEL=./absent\n")
    assert run_moray("serve", status=1).stderr == "moray: error: there is no folder ./absent\n"
    refusal = run_moray("serve", "m", "--max-model-length=5", status=2).stderr
    assert refusal == "moray: error: unknown flag --max-model-length; did you mean --max-model-len?\n"
