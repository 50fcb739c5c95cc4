"""The `MORAY_*` variables: those of a `.env` file, and those that are misspelt."""

import codecs
import difflib
import io
import os
from collections.abc import Iterable
from pathlib import Path

from dotenv.parser import parse_stream

from moray_coordinator.settings import ServerSettings
from moray_worker.contract.errors import StartupError

_PREFIX = "MORAY_"
_NOT_SETTINGS = ("KERNEL_CACHE",)
# Other programs use the prefix too (Kubernetes, for a Service named moray), so only a near miss is refused.
_NEAR_MISS = 0.75


def load_environment(file: Path = Path(".env")) -> None:
    """Add the file's variables to this process's, which win."""
    from_file = _read(file) if file.is_file() else {}
    _refuse_misspelt(os.environ, "the environment")
    _refuse_misspelt(from_file, str(file))
    for name, value in from_file.items():
        if not os.environ.get(name):
            os.environ[name] = value


def _read(file: Path) -> dict[str, str]:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error}") from None
    # Windows PowerShell's `>` writes UTF-16.
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    values = {}
    for line in parse_stream(io.StringIO(content.decode(encoding, errors="surrogateescape"), newline=None)):
        text = line.original.string.strip().removeprefix("export ")
        if text.startswith(_PREFIX) and (line.value is None or "\0" in text):
            raise StartupError(
                f"{file}: the line for {text.split('=')[0].split()[0]!r:.80} is not NAME=value"
            )
        if line.key and line.key.startswith(_PREFIX) and line.value:
            values[line.key] = line.value
    return values


def _refuse_misspelt(variables: Iterable[str], where: str) -> None:
    known = [*(name.upper() for name in ServerSettings.model_fields), *_NOT_SETTINGS]
    for variable in variables:
        name = variable.upper().removeprefix(_PREFIX)
        if variable.upper().startswith(_PREFIX) and name not in known:
            for nearest in difflib.get_close_matches(name, known, n=1, cutoff=_NEAR_MISS):
                raise StartupError(
                    f"{where} has the unknown setting {variable}; did you mean {_PREFIX}{nearest}?"
                )
