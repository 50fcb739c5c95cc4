"""Fuzz the GGUF header: `pip install atheris`, then `python -m tests.fuzz.gguf_header -max_total_time=600`.

Whatever a header holds, the model opens, with its tokenizer and its ranks' plans, or is refused in one line.
"""

import random
import re
import struct
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["moray_worker.describe"]):
    from moray_worker.describe.metadata import open_checkpoint

from moray_coordinator.text.from_gguf import load_gguf_text
from moray_kernels import KernelOptions
from moray_worker.contract.errors import StartupError
from moray_worker.startup.loading import open_weights
from tests.support.gguf_files import write_gguf, write_source

FILE_BYTES = 16 << 20
# Keys that the seeds lack.
MORE_KEYS = [
    *(f"llama.rope.scaling.{key}" for key in ("type", "factor", "original_context_length", "yarn_beta_fast")),
    *(f"tokenizer.ggml.{key}" for key in ("scores", "add_bos_token", "add_eos_token", "eot_token_id")),
    *(
        "general.alignment",
        "general.sampling.temp",
        "split.no",
        "split.count",
        "qwen35moe.nextn_predict_layers",
    ),
]
VALUES = {
    4: [struct.pack("<I", number) for number in (0, 1, 2, 3, 32, 255, 2**31 - 1, 2**32 - 1)],
    5: [struct.pack("<i", -1)],
    6: [struct.pack("<f", number) for number in (0, -1, 1, 4, 1e-30, 1e30, float("inf"), float("nan"))],
    7: [b"\0", b"\1"],
    8: [struct.pack("<Q", len(text)) + text for text in (b"", b"a\nb", b"\xff", b"llama", b"yarn", b"{%")],
    10: [struct.pack("<Q", 2**64 - 1)],
}


def open_header(path, header):
    with path.open("wb") as file:
        file.write(header)
        file.truncate(FILE_BYTES)  # Zeros stand for the weights.
    try:
        checkpoint = open_checkpoint(path)
        load_gguf_text(checkpoint.gguf, checkpoint.vocab_size)
        open_weights(checkpoint, 2, KernelOptions(), dummy=False)
    except StartupError as error:
        assert "\n" not in str(error), str(error)


def mutate(header, most_bytes, seed):
    """Half the time it gives one key a new value of any type, which changing bytes would seldom manage."""
    choose = random.Random(seed)
    if len(header) < 24 or choose.random() < 0.5:
        return atheris.Mutate(header, most_bytes)
    present = re.findall(rb"(?:general|llama|falcon-h1|qwen35moe|tokenizer)\.[a-z_.]+", header)
    key, kind = choose.choice([*present, *map(str.encode, MORE_KEYS)]), choose.choice(list(VALUES))
    value = struct.pack("<I", kind) + choose.choice(VALUES[kind])
    if choose.random() < 0.3:
        count = choose.choice([0, 1, 2, 323])
        value = struct.pack("<IIQ", 9, kind, count) + b"".join(choose.choices(VALUES[kind], k=count))
    fields = (int.from_bytes(header[16:24], "little") + 1) % 2**64
    rest = header[24:].replace(key, key.upper())
    return (header[:16] + struct.pack("<QQ", fields, len(key)) + key + value + rest)[:most_bytes]


def main(folder):
    (corpus := folder / "corpus").mkdir()
    for name in "llama", "falcon-h1", "qwen-moe":
        path = write_gguf(write_source(folder / name, name, num_hidden_layers=2), folder / "m.gguf", "Q4_0")
        end = min(tensor.offset for tensor in open_checkpoint(path).gguf.tensors.values())
        (corpus / name).write_bytes(path.read_bytes()[:end])
    arguments = [sys.argv[0], str(corpus), "-max_len=32768", "-timeout=20", *sys.argv[1:]]
    atheris.Setup(arguments, lambda header: open_header(path, header), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(Path(tempfile.mkdtemp(prefix="moray-fuzz-")))  # libFuzzer exits without unwinding.
