"""Installs the last commit as users would. That is too slow for CI, so `make check-install` runs it."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.end_to_end.hosts import ROOT

pytestmark = pytest.mark.timeout(3600)

LIST_SOURCES = "from moray_kernels.cuda.build import SOURCES; print(*SOURCES.rglob('*.cu*'), sep='\\n')"
# Hides /usr/local/cuda too, where Moray also looks.
BUILD_WITHOUT_NVCC = "import shutil; shutil.which = lambda *_: None; from moray.cli.main import main; main()"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_moray_generates_and_finds_its_cuda_sources(source, folder, tmp_path, check_greedy):
    def run(*command, status=0):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result

    python, requirement = tmp_path / "env/bin/python", f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "env")
    run("git", "clone", "--quiet", ROOT, "clone")
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "./clone")
        [requirement] = tmp_path.glob("moray_serve-*.whl")
    same_torch = f"torch=={version('torch').partition('+')[0]}"  # pip has its gigabytes cached.
    run(python, "-m", "pip", "install", "--no-compile", requirement, same_torch)

    flags = ["--raw", "--json", "--temperature=0", "--max-tokens=8", "--ignore-eos", "--device=cpu"]
    reply = json.loads(run("env/bin/moray", "generate", "a", "--model", folder, *flags).stdout)
    from tokenizers import Tokenizer

    check_greedy(Tokenizer.from_file(str(folder / "tokenizer.json")).encode("a").ids, reply["token_ids"], 8)

    installed = run(python, "-c", LIST_SOURCES).stdout.splitlines()
    assert all(path.startswith(str(tmp_path / "env")) for path in installed)
    assert len(installed) == len(list((tmp_path / "clone/kernels").rglob("*.cu*"))) > 0
    refusal = run(python, "-c", BUILD_WITHOUT_NVCC, "kernels", "build", "--arch=sm_80", status=1).stderr
    assert "moray: error: nvcc was not found: set CUDA_HOME" in refusal
