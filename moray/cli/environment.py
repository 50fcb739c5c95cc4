"""Moray's variables and vLLM's: those of a `.env` file, and those that are misspelt."""

import codecs
import difflib
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from moray_coordinator.settings import ServerSettings
from moray_worker.contract.errors import StartupError, as_startup_error

_OURS = re.compile(r"(MORAY|VLLM)[_-]", re.IGNORECASE)
# `set`, `setenv` and `$env:` are other shells' ways.
_LINE_OF_OURS = re.compile(
    r"^[^\w#\n]*(?:(?:export|set|setenv)\s+|env:)?[\"']?((?:MORAY|VLLM)[_-][\w-]*)",
    re.IGNORECASE | re.MULTILINE,
)
_KNOWN = (*(f"MORAY_{name.upper()}" for name in ServerSettings.model_fields), "MORAY_KERNEL_CACHE")
_LIKE_A_KEY = re.compile(r"API.?KE|(KEYS?|TOKEN|SECRET|PASSWORD|AUTH)(_?\d+|_FILE|_PATH)?$")
# Other programs use the prefix too (Kubernetes, for a Service named moray), so only a near miss is refused.
_NEAR_MISS = 0.75


def load_environment(file: Path = Path(".env")) -> None:
    """Add the file's variables to this process's, which win. Their names may be in either case."""
    from_file = _read(file) if file.is_file() else {}
    values = _understood(from_file, str(file)) | _understood(os.environ, "the environment")
    for name in [name for name in os.environ if name.upper() in values]:
        del os.environ[name]
    os.environ.update(values)


def _read(file: Path) -> dict[str, str]:
    with as_startup_error(OSError, saying=f"cannot read {file}"):
        content = file.read_bytes()
    # Windows PowerShell's `>` writes UTF-16.
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    values = {}
    # Joined files keep their byte-order marks.
    whole = content.decode(encoding, errors="surrogateescape").replace("\ufeff", "")
    for line in parse_stream(io.StringIO(whole, newline=None)):
        text = line.original.string
        # An open quote swallows later lines, and PowerShell's `>>` adds UTF-16 to any file.
        for place, name in enumerate(_LINE_OF_OURS.findall(text.replace("\0", ""))):
            if place or line.key != name or line.value is None or "\0" in text:
                # Only the name is shown, since the rest may be a key.
                problem = "is not NAME=value, or follows an open quote"
                raise StartupError(f"{file}: the line for {name:.80} {problem}")
        if line.key and line.value:
            values[line.key] = line.value
    return values


def _understood(variables: Mapping[str, str], where: str) -> dict[str, str]:
    values = {}
    for given in sorted(filter(_OURS.match, variables), reverse=True):  # Capitals come last, and win.
        name = given.upper()
        if name not in (*_KNOWN, "VLLM_API_KEY"):
            _refuse_misspelt(name, f"{where} has the unknown setting {given}")
        if variables[given]:
            values[name] = variables[given]
    return values


def _refuse_misspelt(name: str, problem: str) -> None:
    if name.startswith("MORAY"):
        stems = [each.removeprefix("MORAY_") for each in _KNOWN]
        for nearest in difflib.get_close_matches(name[len("MORAY_") :], stems, n=1, cutoff=_NEAR_MISS):
            raise StartupError(f"{problem}; did you mean MORAY_{nearest}?")
    if _LIKE_A_KEY.search(name):  # Ignoring it would leave open a server that was meant to be locked.
        raise StartupError(f"{problem}, which looks like a key; use MORAY_API_KEY or MORAY_ADMIN_KEY")
