"""Tells whether two processes, on any hosts, have the same bytes of a local checkpoint."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock

from moray_worker.contract.errors import as_startup_error
from moray_worker.describe.gguf.files import part_names
from moray_worker.describe.metadata import Checkpoint, weight_files

_PIECE_BYTES = 16 * 2**20  # Pieces are hashed side by side.
_THREADS = 16
_DIGEST_BYTES = hashlib.sha256().digest_size


def fingerprint(checkpoint: Checkpoint) -> str:
    """Of every file that a rank reads."""
    if checkpoint.gguf:
        files = list(map(Path, part_names(checkpoint.location)))
    else:
        configs = (checkpoint.folder / name for name in ("config.json", "hf_quant_config.json"))
        files = [*filter(Path.exists, configs), *weight_files(checkpoint.folder)]
    with as_startup_error(OSError, saying=f"cannot read {checkpoint.location}"):
        return _joined(map(_digest, files)).hex()


def _digest(file: Path) -> bytes:
    """A large file's is kept until the file is touched, so only a host's first start reads it twice."""
    status = file.stat()
    if status.st_size <= _PIECE_BYTES:
        return _read_digest(file)
    key = str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moray", "digests")
    kept = cache / hashlib.sha256(ascii(key).encode()).hexdigest()
    with ExitStack() as stack:
        with suppress(OSError):  # Not kept yet, or the cache is read-only.
            stack.enter_context(FileLock(kept.with_suffix(".lock")))
            if len(digest := kept.read_bytes()) == _DIGEST_BYTES:
                return digest
        digest = _read_digest(file)
        with suppress(OSError):
            kept.write_bytes(digest)
        return digest


def _read_digest(file: Path) -> bytes:
    with file.open("rb") as content, ThreadPoolExecutor(_THREADS, "digest") as threads:
        starts = range(0, file.stat().st_size, _PIECE_BYTES)
        return _joined(threads.map(partial(_digest_of_piece, content.fileno()), starts))


def _digest_of_piece(descriptor: int, start: int) -> bytes:
    return hashlib.sha256(os.pread(descriptor, _PIECE_BYTES, start)).digest()


def _joined(digests: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(digests)).digest()
