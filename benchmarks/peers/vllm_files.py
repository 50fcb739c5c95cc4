"""Loads single files of vLLM 0.26, so that neither the server nor its dependencies need be importable."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

_MAMBA_OPS = "vllm.model_executor.layers.mamba.ops"
_UNUSED = ("", ".envs", ".logger", ".platforms", ".utils.platform_utils", ".v1.attention.backends.utils")


@functools.cache
def folder() -> Path:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("vLLM is not installed", name="vllm")
    return Path(spec.origin).parent


@functools.cache
def scalar_types() -> Any:
    spec = importlib.util.spec_from_file_location("vllm_scalar_type", folder() / "scalar_type.py")
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.scalar_types


@functools.cache
def mamba_module(name: str) -> Any:
    package = ModuleType(_MAMBA_OPS)
    package.__path__ = [str(folder().joinpath(*_MAMBA_OPS.split(".")[1:]))]
    import triton
    import triton.language

    stand_ins: dict[str, Any] = {f"vllm{unused}": MagicMock() for unused in _UNUSED}
    stand_ins["vllm.platforms"].current_platform.is_xpu.return_value = False
    stand_ins["vllm.triton_utils"] = SimpleNamespace(triton=triton, tl=triton.language, HAS_TRITON=True)
    sys.modules.update(stand_ins | {_MAMBA_OPS: package})
    try:
        return importlib.import_module(f"{_MAMBA_OPS}.{name}")
    finally:
        for stand_in in stand_ins:
            del sys.modules[stand_in]
