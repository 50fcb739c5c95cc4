"""Find a model and read everything about it but its weights. Loads no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moray_worker.checkpoint.config import Config, read_json
from moray_worker.checkpoint.download import METADATA_FILES, download
from moray_worker.checkpoint.quantization import Quantization, read_quantization
from moray_worker.errors import StartupError
from moray_worker.layers.spec import ModelSpec
from moray_worker.models.families import describe

_INDEX_FILE = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"

# Chat turns end with this token, which Falcon-H1's configs leave out and its sizes number differently.
_END_OF_TURN = {"falcon_h1": "<|im_end|>"}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Config
    spec: ModelSpec
    quantization: Quantization
    generation_config: dict[str, Any]
    """generation_config.json as it stands; empty if there is none."""
    model_type: str
    vocab_size: int
    max_positions: int
    stop_token_ids: tuple[int, ...]


def open_checkpoint(model: str | Path, *, weights: bool = True) -> Checkpoint:
    """Read a folder, or a Hugging Face model after downloading what is needed of it.

    With `weights=False` the weight files are neither fetched nor looked for.
    """
    folder = Path(model).expanduser()
    if folder.is_file():
        raise StartupError(f"{model} is a file; name the folder that holds config.json")
    is_local = folder.is_dir()
    if not is_local:
        if isinstance(model, Path) or model.startswith(("/", ".", "~")):
            raise StartupError(f"there is no folder {model}")
        folder = download(model, METADATA_FILES)
    checkpoint = _read_folder(folder.absolute())
    if weights:
        if not is_local:
            # A snapshot's folder is named for its commit, so the weights come from the same one.
            download(str(model), _weight_file_names(folder), commit=folder.name)
        weight_files(folder)
    return checkpoint


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's safetensors files, all of which exist."""
    paths = [folder / name for name in _weight_file_names(folder)]
    for path in paths:
        if path.is_file():
            continue
        if path.name == _SINGLE_FILE:
            raise StartupError(
                f"{folder} has neither {_SINGLE_FILE} nor {_INDEX_FILE}; Moray does not load .bin weights"
            )
        raise StartupError(f"{path} is missing, though {_INDEX_FILE} lists it")
    return paths


def _weight_file_names(folder: Path) -> tuple[str, ...]:
    if not (folder / _INDEX_FILE).exists():
        return (_SINGLE_FILE,)
    names = list(Config(read_json(folder / _INDEX_FILE), _INDEX_FILE).section("weight_map").fields.values())
    for name in names:
        if not isinstance(name, str) or "/" in name or not name.endswith(".safetensors"):
            raise StartupError(f"{_INDEX_FILE} lists {name!r}, which is not a safetensors file beside it")
    return tuple(sorted(set(names)))


def _read_folder(folder: Path) -> Checkpoint:
    def optional(name: str) -> Config:
        return Config(read_json(folder / name, required=False), name)

    config = Config(read_json(folder / "config.json"))
    generation = optional("generation_config.json")
    spec = describe(config)
    model_type = config.get("model_type")
    stop_ids = _stop_ids(config) + _stop_ids(generation)
    if model_type in _END_OF_TURN:
        added = optional("tokenizer.json").get("added_tokens", [])
        stop_ids += [token["id"] for token in added if token["content"] == _END_OF_TURN[model_type]]
    return Checkpoint(
        folder=folder,
        config=config,
        spec=spec,
        quantization=read_quantization(config, optional("hf_quant_config.json")),
        generation_config=dict(generation.fields),
        model_type=model_type,
        vocab_size=spec.vocab_size,
        max_positions=config.count("max_position_embeddings"),
        stop_token_ids=tuple(each for each in dict.fromkeys(stop_ids) if each < spec.vocab_size),
    )


def _stop_ids(config: Config) -> list[int]:
    value = config.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(each) is int and each >= 0 for each in ids):
        raise config.refusal("eos_token_id", "must hold token ids")
    return list(ids)
