import re
from pathlib import Path

import pytest

from moray_coordinator.settings import ServerSettings, flag_of, load_settings
from moray_worker.contract.errors import StartupError


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    config = tmp_path / "moray.yaml"
    config.write_bytes(b"\xef\xbb\xbfmodel: m\r\ngrpc-port: 1\r\nmax_num_seqs: 1\r\nmax-model-len: 100\r\n")
    monkeypatch.setenv("MORAY_GRPC_PORT", "2")
    monkeypatch.setenv("MORAY_MAX_NUM_SEQS", "2")
    monkeypatch.setenv("MORAY_MAX_MODEL_LEN", "")
    settings = load_settings({"grpc_port": "3"}, config)
    assert (settings.grpc_port, settings.max_num_seqs, settings.max_model_len) == (3, 2, 100)


def test_an_error_names_where_the_value_came_from(tmp_path, monkeypatch):
    with pytest.raises(StartupError, match="name a model"):
        load_settings({})
    with pytest.raises(StartupError, match=r"^--mamba-ssu-algorithm is 'diagonal'.*'horizontal'"):
        load_settings({"model": "m", "mamba_ssu_algorithm": "diagonal"})
    monkeypatch.setenv("MORAY_GRPC_PORT", "70000")
    with pytest.raises(StartupError, match=r"^MORAY_GRPC_PORT is '70000'"):
        load_settings({"model": "m"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("grpc-prot: 1", "did you mean grpc_port"),
        ("grpc-port: -1", r"grpc_port in .*moray\.yaml is -1"),
        ("- a", "must map"),
        ("a: [", "cannot read"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, text, cause):
    config = tmp_path / "moray.yaml"
    config.write_text(text)
    with pytest.raises(StartupError, match=cause) as refusal:
        load_settings({"model": "m"}, config)
    assert "\n" not in str(refusal.value)


def test_the_docs_list_exactly_the_public_settings():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    listed = re.findall(r"^\| `(--[a-z-]+)`", page.partition("## Commands")[0], re.MULTILINE)
    public = [flag_of(name) for name, field in ServerSettings.model_fields.items() if field.description]
    assert sorted(listed) == sorted(public)
