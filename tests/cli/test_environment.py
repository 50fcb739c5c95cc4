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
    monkeypatch.setattr(
        os, "environ", {k: v for k, v in os.environ.items() if not k.startswith(("MORAY_", "VLLM_"))}
    )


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


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("name", ["MORAY_API_KEY", "moray_api_key", "VLLM_API_KEY", "vllm_api_key"])
def test_a_key_is_honoured_under_each_of_its_names(tmp_path, name, in_file):
    os.environ.update(MORAY_API_KEY="", VLLM_API_KEY="")  # As Compose passes them when they are unset.
    if in_file:
        (tmp_path / ".env").write_text(f"{name}=hunter2\n")
    else:
        os.environ[name] = "hunter2"
    load_environment()
    assert [key.get_secret_value() for key in load_settings({"model": "m"}).api_key] == ["hunter2"]


@pytest.mark.parametrize(
    "line",
    [
        *(f"{name}=hunter2" for name in ("MORAY_KEY", "MORAY_TOKEN", "moray-api-key", "MORAY_API_KEY_FILE")),
        *(f"{name}=hunter2" for name in ("VLLM_APIKEY", "VLLM_API_KEYS", "VLLM_API_TOKEN", "vllm_secret")),
        "MORAY_API_KEY:hunter2",
        "VLLM_API_KEY hunter2",
        "set MORAY_API_KEY=hunter2",
        "$env:MORAY_API_KEY='hunter2'",
        'set "MORAY_API_KEY=hunter2"',
        "- MORAY_API_KEY=hunter2",
        'A="open\nMORAY_API_KEY=hunter2\nB="closed"\n',
        "A=1\n" + "MORAY_API_KEY=hunter2\r\n".encode("utf-16-le").decode(),
    ],
)
def test_what_looks_like_a_key_and_is_not_understood_stops_the_start(tmp_path, line):
    (tmp_path / ".env").write_text(line)
    with pytest.raises(StartupError) as refusal:
        load_environment()
    assert "hunter2" not in str(refusal.value)


def test_a_key_in_the_second_of_two_joined_files_is_honoured(tmp_path):
    (tmp_path / ".env").write_text("\ufeff# MORAY_API_KEY=old\n\ufeffMORAY_API_KEY=hunter2\n")
    load_environment()
    assert os.environ["MORAY_API_KEY"] == "hunter2"


def test_a_misspelt_variable_is_refused_but_those_of_kubernetes_are_not():
    for name in "SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_GRPC", "PORT_8000_TCP", "GRPC_PORT_50051_TCP":
        os.environ[f"MORAY_{name}"] = "1"
    os.environ.update(VLLM_MAX_TOKENIZE_TOKENS="1", VLLM_USE_FASTOKENS="1", OPENAI_API_KEY="theirs")
    load_environment()
    os.environ["MORAY_TENSOR_PARALEL_SIZE"] = "2"
    with pytest.raises(StartupError, match="did you mean MORAY_TENSOR_PARALLEL_SIZE"):
        load_environment()


def test_the_command_reads_the_file_and_names_the_nearest_flag(tmp_path):
    (tmp_path / ".env").write_text("MORAY_MODEL=./absent\n")
    assert run_moray("serve", status=1).stderr == "moray: error: there is no folder ./absent\n"
    refusal = run_moray("serve", "m", "--max-model-length=5", status=2).stderr
    assert refusal == "moray: error: --max-model-length is unknown: did you mean --max-model-len?\n"
