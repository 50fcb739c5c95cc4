"""Finding a compiler, keying its cache, and refusing a host that cannot run what it builds."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from moray_kernels import KernelError
from moray_kernels.cuda import build, compiler, host

CUDA_12_4 = ("12.4", "sm_75 sm_80 sm_86 sm_89 sm_90")
CUDA_13_2 = ("13.2", "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 sm_121")


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def write_nvcc(home, release, targets):
    answers = f"--version) echo 'Cuda compilation tools, release {release}, V{release}.1';;"
    answers += (
        f" --list-gpu-code) echo {targets};; *) echo 'a.cu(1): error: unsupported GNU version'; exit 1;;"
    )
    return write_program(home / "bin" / "nvcc", f'case "$1" in {answers} esac')


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has g++, and only the toolkits that a test writes into it."""
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: str(tmp_path) in (which(name) or "") and which(name))
    for name in ("CUDA_HOME", "CUDA_PATH", "NVCC_CCBIN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "usr/bin"))
    monkeypatch.setenv("MORAY_KERNEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    write_program(tmp_path / "usr/bin/g++", "")
    compiler._in_wheel.cache_clear()
    yield tmp_path
    compiler._in_wheel.cache_clear()


def install_wheel(machine):
    about = machine / "site" / "nvidia_cuda_nvcc-13.2.86.dist-info"
    about.mkdir(parents=True)
    (about / "RECORD").write_text("nvidia/cu13/bin/nvcc.profile,,\nnvidia/cu13/bin/nvcc,,\n")
    return write_nvcc(machine / "site/nvidia/cu13", *CUDA_13_2)


def test_the_wheel_comes_before_the_system_and_after_a_chosen_toolkit_that_can(machine, monkeypatch):
    write_nvcc(machine / "usr", *CUDA_13_2)
    in_wheel, chosen = install_wheel(machine), write_nvcc(machine / "chosen", *CUDA_12_4)
    assert build.compiler_for("sm_90a").nvcc == in_wheel
    monkeypatch.setenv("CUDA_HOME", str(machine / "chosen"))
    assert build.compiler_for("sm_90a").nvcc == chosen
    assert build.compiler_for("sm_120").nvcc == in_wheel


def test_a_failed_build_gives_its_cause(machine):
    with pytest.raises(KernelError, match=r"nvcc was not found.*\[cuda\]"):
        build.build_all("sm_80")
    write_nvcc(machine / "usr", *CUDA_12_4)
    with pytest.raises(KernelError, match=r"CUDA 12\.4.*see .*\.log\. error: unsupported GNU version"):
        build.build_all("sm_80")


def test_the_cache_key_covers_headers_the_target_and_the_compiler(machine, monkeypatch):
    write_nvcc(machine / "usr", *CUDA_13_2)
    sources = shutil.copytree(build.SOURCES, machine / "sources")
    scan, norms = sources / "mamba" / "scan.cu", sources / "norms.cu"
    before = [build.library_path(source, "sm_80") for source in (scan, norms)]
    assert before[0] == build.library_path(build.SOURCES / "mamba" / "scan.cu", "sm_80")
    assert before[0].name != build.library_path(scan, "sm_90a").name
    with (sources / "recurrent" / "state.cuh").open("a") as header:  # Another header includes it.
        header.write("\n")
    assert build.library_path(scan, "sm_80") != before[0]
    assert build.library_path(norms, "sm_80") == before[1]
    monkeypatch.setenv("CUDA_HOME", str(write_nvcc(machine / "other", *CUDA_12_4).parents[1]))
    assert build.library_path(norms, "sm_80") != before[1]


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)])
def test_only_a_portable_build_holds_launches_to_a_small_card(capability):
    native, portable = (build._flags(build.architecture_of(capability, each)) for each in (False, True))
    assert "-DMORAY_PORTABLE" in portable and "-DMORAY_PORTABLE" not in native
    assert f"-gencode=arch=compute_80,code=sm_{capability[0]}0" in portable


@pytest.fixture
def check(machine, monkeypatch):
    def run(driver=(13, 0), cuda="13.2", card=(12, 0), toolkit=CUDA_13_2, targets="sm_80 sm_90 sm_120"):
        write_nvcc(machine / "usr", *toolkit)
        monkeypatch.setattr(host, "driver_release", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(card))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "the card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", targets.split)
        host.check_host()

    return run


@pytest.mark.parametrize(
    "setup, message",
    [
        ({"driver": None}, "no NVIDIA driver.*--gpus all"),
        ({"cuda": None}, r"built without CUDA.*\[cuda\]"),
        (
            {"driver": (12, 8), "card": None},
            r"CUDA 12\.8 at most.*torch.*driver to 580 or later.*for CUDA 12",
        ),
        ({"card": None}, "offers no GPU.*CUDA_VISIBLE_DEVICES"),
        ({"card": (7, 5)}, "the card is older than sm_80"),
        ({"targets": "sm_80 sm_90 sm_100a"}, r"no kernels for the card \(sm_120\)"),
        ({"toolkit": CUDA_12_4}, r"CUDA 12\.4\) cannot build for sm_120.*\[cuda\]"),
        ({"driver": (12, 8), "cuda": "12.8"}, r"CUDA 13\.2\) builds needs CUDA 13.*CUDA_HOME"),
    ],
)
def test_a_host_that_cannot_serve_is_told_the_remedy(check, setup, message):
    with pytest.raises(KernelError, match=message):
        check(**setup)


def test_a_later_minor_release_runs_on_the_driver_but_needs_a_host_compiler(check, machine):
    check(card=(12, 1))
    check(targets="sm_80 compute_90")
    (machine / "usr/bin/g++").unlink()
    with pytest.raises(KernelError, match=r"g\+\+ was not found"):
        check()


def test_the_release_is_read_from_the_driver_itself(tmp_path):
    source = "int cuDriverGetVersion(int* version) { *version = 12080; return 0; }"
    command = ["gcc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    program = "from moray_kernels.cuda.host import driver_release; assert driver_release() == (12, 8)"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
