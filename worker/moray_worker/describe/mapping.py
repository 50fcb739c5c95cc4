"""Open one safetensors file, or say in one line what is wrong with it."""

from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from moray_worker.contract.errors import StartupError

LFS_POINTER_START = b"version https://git-lfs"


def map_safetensors(file: Path, framework: Literal["pt", "numpy"] = "pt") -> Any:
    """The header is checked against the file's length. Only `pt` loads torch."""
    try:
        with file.open("rb") as content:
            refuse_lfs_pointer(content.read(len(LFS_POINTER_START)), file)
        return safe_open(file, framework=framework)
    except SafetensorError as error:
        raise StartupError(f"{file} is cut short or damaged: {error}") from None
    except (OSError, RuntimeError) as error:
        raise StartupError(f"cannot read {file}: {error}") from None


def refuse_lfs_pointer(start: bytes | bytearray, file: Path | str) -> None:
    if start.startswith(LFS_POINTER_START):
        raise StartupError(f"{file} is a Git LFS pointer, not the weights; run `git lfs pull`")
