import os
import shutil

import pytest

from moray_worker.describe import fingerprint as module
from moray_worker.describe.metadata import open_checkpoint
from tests.support.checkpoints import write_checkpoint


@pytest.mark.parametrize("cache", ["cache", "/dev/null"])
def test_a_copy_is_the_same_and_one_bit_is_not_even_with_the_old_size_and_time(tmp_path, monkeypatch, cache):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
    monkeypatch.setattr(module, "_PIECE_BYTES", 4096)  # So that these files count as large.

    def of(folder):
        return module.fingerprint(open_checkpoint(folder))

    folder = write_checkpoint(tmp_path / "tiny", "llama", shards=2)
    first = of(folder)
    assert first == of(folder) == of(shutil.copytree(folder, tmp_path / "copy"))
    file = max(folder.glob("*.safetensors"))
    content, before = bytearray(file.read_bytes()), file.stat()
    content[-5000] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert of(folder) != first
