"""Models by name, through the Hub's real client, which reads its settings once and so gets a process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moray_worker.contract.errors import StartupError
from moray_worker.describe.gguf.hub import choose_file
from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import write_gguf, write_source
from tests.support.ranks import logprobs_on_ranks
from tests.worker.describe.fake_hub import COMMIT, OLD_COMMIT, FakeHub

OPEN_EACH = """
import json, sys
from moray_worker.describe.metadata import open_checkpoint
from moray_worker.contract.errors import StartupError
from moray_worker.contract.settings import HubOptions
results, hub = [], HubOptions(*json.loads(sys.argv[2]))
for model in sys.argv[3:]:
    try:
        results.append(open_checkpoint(model, weights=sys.argv[1] == "True", hub=hub).location)
    except StartupError as error:
        results.append(f"error: {error}")
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    folder = write_checkpoint(root / "oss", "gpt-oss", shards=2)
    for spare in "original/config.json", "original/model.safetensors", "metal/model.bin":
        (folder / spare).parent.mkdir(exist_ok=True)
        (folder / spare).write_text("spare")
    source = write_source(root / "gated", "falcon-h1", num_hidden_layers=1)
    (root / "GGUF").mkdir()
    write_gguf(source, root / "GGUF/tiny-Q4_0.gguf", "Q4_0", tensors_per_part=12)
    write_gguf(source, root / "GGUF/tiny-Q8_0.gguf", "Q8_0")
    write_gguf(source, source / "tiny-Q8_0.gguf", "Q8_0")
    for name in ("oss", "GGUF"):
        shutil.copytree(root / name, root / f"{name}@old")
    return root


@pytest.fixture
def hub(root):
    with FakeHub(root) as hub:
        yield hub


def open_each(hub, home, *models, weights=True, offline=False, revision=None, folder=None):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_OFFLINE": str(int(offline))}
    environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", OPEN_EACH, str(weights), json.dumps([revision, folder]), *models]
    return json.loads(subprocess.check_output(command, env=environment, timeout=300).splitlines()[-1])


def test_needed_files_come_once_and_then_load_offline_from_a_read_only_cache(hub, root, tmp_path):
    home, models = tmp_path / "a home", ("owner/oss", "owner/GGUF:q4_0")
    locations = open_each(hub, home, *models)
    needed = {file.name for file in [*(root / "oss").glob("*.*"), *root.glob("GGUF/*Q4_0*")]}
    assert hub.downloaded == needed

    subprocess.run(["chmod", "-R", "a-w", home], check=True)
    *again, absent = open_each(hub, home, *models, "owner/GGUF:Q8_0", offline=True)
    assert again == locations and "not wholly in the Hugging Face cache" in absent
    for cached, original in zip(locations, [root / "oss", min(root.glob("GGUF/*Q4_0*"))], strict=True):
        assert torch.equal(logprobs_on_ranks(cached, 1, [5, 6, 7]), logprobs_on_ranks(original, 1, [5, 6, 7]))
    assert os.path.islink(locations[1])
    subprocess.run(["chmod", "-R", "u+w", home], check=True)


def test_a_header_is_read_without_downloading_and_refusals_are_one_line(hub, tmp_path):
    refusals = {
        "owner/gated": "is gated",
        "owner/gated:Q8_0": "is gated",
        "owner/absent:Q4_0": "neither a folder nor a Hugging Face model",
        "owner/GGUF:Q2_K": "tiny-Q4_0-00001-of-00002.gguf, tiny-Q8_0.gguf",
        "owner/GGUF": "name one like owner/GGUF:Q4_0",
        "owner/oss:Q4_0": "no GGUF model",
    }
    location, _, *errors = open_each(hub, tmp_path, "owner/GGUF:Q4_0", "owner/oss", *refusals, weights=False)
    assert location == "owner/GGUF:Q4_0"
    assert {name.rpartition(".")[2] for name in hub.downloaded} == {"json"}
    for error, words in zip(errors, refusals.values(), strict=True):
        assert error.startswith("error: ") and words in error and "\n" not in error, error


def test_a_revision_goes_to_the_download_folder_and_its_commit_then_loads_offline(hub, tmp_path):
    models, options = ("owner/oss", "owner/GGUF:Q8_0"), {"folder": str(tmp_path / "models")}
    locations = open_each(hub, tmp_path, *models, revision="old", **options)
    assert all(each.startswith(options["folder"]) and OLD_COMMIT in each for each in locations)
    assert all(COMMIT in each for each in open_each(hub, tmp_path, *models, **options))
    assert open_each(hub, tmp_path, *models, revision=OLD_COMMIT, offline=True, **options) == locations
    assert all("check --revision" in each for each in open_each(hub, tmp_path, *models, revision="absent"))


def test_a_refusal_keeps_its_cause_and_a_cache_may_lack_an_optional_file(hub, tmp_path):
    [location] = open_each(hub, tmp_path, "owner/oss")
    Path(location, "generation_config.json").unlink()
    assert open_each(hub, tmp_path, "owner/oss", offline=True) == [location]
    hub.status = 429
    assert all("429" in error for error in open_each(hub, tmp_path, "owner/gated", "owner/GGUF:Q8_0"))


def test_a_tag_names_exactly_one_file():
    files = [
        "m-BF16.gguf",
        "m.f16.gguf",
        "mmproj-F16.gguf",
        "m-Q4_0.gguf",
        "m-Q4_0_4_4.gguf",
        "m-IQ4_XS.gguf",
    ]
    files += [
        "Q8_0/m-Q8_0-00002-of-00002.gguf",
        "Q8_0/m-Q8_0-00001-of-00002.gguf",
        "a-Q6_K.gguf",
        "b-Q6_K.gguf",
    ]
    chosen = [choose_file("r", tag, files) for tag in ("F16", "Q4_0", "q8_0", "b-Q6_K.gguf")]
    assert chosen == ["m.f16.gguf", "m-Q4_0.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "b-Q6_K.gguf"]
    for tag, problem in ("Q6_K", "several files"), ("Q4_XS", "no file"), ("", "no file"):
        with pytest.raises(StartupError, match=problem):
            choose_file("r", tag, files)
