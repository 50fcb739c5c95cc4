"""Find a model and read everything about it but its weights. Loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moray_worker.contract.errors import StartupError, as_startup_error
from moray_worker.contract.settings import EngineSettings, HubOptions
from moray_worker.contract.speculation import Speculation
from moray_worker.describe.config import Config, read_json
from moray_worker.describe.download import download_metadata, download_weights
from moray_worker.describe.eagle3 import describe_eagle3
from moray_worker.describe.families.registry import MTP_HEADS, describe
from moray_worker.describe.gguf.files import Gguf, read_gguf
from moray_worker.describe.gguf.hub import open_hub_gguf
from moray_worker.describe.gguf.tokenizer import tokenizer_definition
from moray_worker.describe.gguf.translation import config_of, generation_config_of, text_model_of
from moray_worker.describe.mapping import map_safetensors
from moray_worker.describe.quantization import Quantization, gguf_quantization
from moray_worker.describe.quantizers import read_quantization
from moray_worker.describe.spec import Eagle3Spec, ModelSpec, MtpSpec
from moray_worker.describe.text_config import text_config

_INDEX_FILE = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_USUAL_HUB = HubOptions()
_MTP_PREFIX = "mtp."

# Chat turns end with this token, which these families' configs leave out.
_END_OF_TURN, _CHATML_FAMILIES = "<|im_end|>", ("falcon_h1", "qwen3")


@dataclass(frozen=True)
class Checkpoint:
    location: str
    """What another process opens: a folder or GGUF file, or the Hub's name for a file that is still there."""
    config: Config
    spec: ModelSpec
    quantization: Quantization
    generation_config: dict[str, Any]
    """generation_config.json as it stands; empty if there is none."""
    model_type: str
    vocab_size: int
    max_positions: int
    stop_token_ids: tuple[int, ...]
    gguf: Gguf | None = None
    commit: str | None = None
    """Of a model that was named as on the Hub."""
    drafter: MtpSpec | Eagle3Spec | None = None
    """The head that --speculative-config asks for."""
    drafter_folder: Path | None = None
    """Of one that is no part of the model's own files."""

    @property
    def folder(self) -> Path:
        """Of a model that is not GGUF."""
        return Path(self.location)

    def has_weight_files(self) -> bool:
        """Whether they are all on this machine."""
        if self.gguf:
            return Path(self.location).is_file()
        folders = filter(None, (self.folder, self.drafter_folder))
        return all((folder / name).is_file() for folder in folders for name in _weight_file_names(folder))

    def has_mtp_head(self) -> bool:
        """By the tensors' names, or by the config where those are not on this machine."""
        if self.gguf or self.model_type not in MTP_HEADS:
            return False
        if (self.folder / _INDEX_FILE).exists():
            names = Config(read_json(self.folder / _INDEX_FILE)).section("weight_map").fields.keys()
        elif (self.folder / _SINGLE_FILE).exists():
            names = map_safetensors(self.folder / _SINGLE_FILE, "numpy").keys()
        else:
            return bool(
                self.config.get("mtp_num_hidden_layers") or self.config.get("num_nextn_predict_layers")
            )
        return any(name.startswith(_MTP_PREFIX) for name in names)

    def tokenizer_definition(self) -> str | None:
        """The text of a tokenizer.json, if the model has a tokenizer."""
        if self.gguf:
            return tokenizer_definition(self.gguf.fields)
        path = self.folder / "tokenizer.json"
        with as_startup_error(OSError, ValueError, saying=f"cannot read {path}"):
            return path.read_text(encoding="utf-8-sig") if path.exists() else None

    def under_flags(self, load_format: str, quantization: str | None) -> "Checkpoint":
        """The model as --load-format and --quantization make it. They must not contradict the files."""
        if load_format == ("safetensors" if self.gguf else "gguf"):
            raise StartupError(f"--load-format {load_format} does not match {self.location}; leave it out")
        chosen = self.quantization.under_flag(quantization, self.spec, dummy=load_format == "dummy")
        return replace(self, quantization=chosen)


def open_checkpoint(
    model: str | Path,
    *,
    weights: bool = True,
    hub: HubOptions = _USUAL_HUB,
    overrides: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Read a folder or a GGUF file, or a Hugging Face model after downloading what is needed of it.

    With `weights=False` the weight files are neither fetched nor looked for; of GGUF, only headers are read.
    """
    folder = Path(model).expanduser()
    if folder.is_file():
        # Not resolved: the parts of a split file lie beside the Hub cache's links, not beside its blobs.
        return _from_gguf(read_gguf(str(folder.absolute())), str(folder.absolute()), overrides)
    is_local = folder.is_dir()
    if not is_local:
        if isinstance(model, Path) or model.startswith(("/", ".", "~")):
            raise StartupError(f"there is no {'file' if folder.suffix == '.gguf' else 'folder'} {model}")
        if ":" in model:
            gguf, file, commit = open_hub_gguf(model, hub, weights=weights)
            return replace(_from_gguf(gguf, str(file or model), overrides), commit=commit)
        if folder.suffix == ".gguf":
            raise StartupError(f"there is no file {model}; one on Hugging Face is named like OWNER/REPO:Q4_0")
        folder = download_metadata(model, hub)
    _refuse_adapter(model, folder)
    if not (folder / "config.json").exists():
        advice = "name the file itself" if is_local else f"name one like {model}:Q4_0"
        raise StartupError(f"{model}: config.json is missing; for a GGUF file, {advice}")
    checkpoint = replace(_read_folder(folder.absolute(), overrides), commit=None if is_local else folder.name)
    if weights:
        if not is_local:
            download_weights(str(model), _weight_file_names(folder), hub._replace(revision=folder.name))
        for file in weight_files(folder):
            map_safetensors(file, "numpy")
    return checkpoint


def open_model(settings: EngineSettings, *, weights: bool = True) -> Checkpoint:
    """The checkpoint as the settings make it."""
    dummy, speculation = settings.load_format == "dummy", settings.speculative_config
    if dummy and speculation and speculation.synthetic_acceptance_length is None:
        raise StartupError(
            "random weights say nothing of how many drafts a model accepts; add to --speculative-config "
            '"rejection_sample_method": "synthetic" and a "synthetic_acceptance_length"'
        )
    weights = weights and not dummy
    checkpoint = open_checkpoint(
        settings.model, weights=weights, hub=settings.hub, overrides=settings.hf_overrides
    )
    checkpoint = checkpoint.under_flags(settings.load_format, settings.quantization)
    if not speculation or speculation.method == "ngram":
        return checkpoint
    if checkpoint.gguf:
        raise StartupError(f"{speculation.method} needs a safetensors checkpoint; with GGUF, use ngram")
    if speculation.method == "mtp":
        return _with_mtp(checkpoint, speculation, dummy)
    return _with_eagle3(
        checkpoint, speculation, settings.hub._replace(revision=speculation.revision), weights
    )


def _with_mtp(checkpoint: Checkpoint, speculation: Speculation, dummy: bool) -> Checkpoint:
    if not (checkpoint.model_type in MTP_HEADS if dummy else checkpoint.has_mtp_head()):
        raise StartupError(
            f"{checkpoint.location} has no MTP head; use ngram or eagle3 in --speculative-config"
        )
    spec, spellings = checkpoint.spec, checkpoint.spec.spellings
    unread = tuple(prefix for prefix in spellings.unread if prefix != _MTP_PREFIX)
    spec = replace(spec, spellings=replace(spellings, unread=unread))
    head = MTP_HEADS[checkpoint.model_type](checkpoint.config, spec)
    return replace(checkpoint, spec=spec, drafter=replace(head, fp8_head=speculation.fp8_head))


def _with_eagle3(
    checkpoint: Checkpoint, speculation: Speculation, hub: HubOptions, weights: bool
) -> Checkpoint:
    name, spec = str(speculation.model), checkpoint.spec
    if not (folder := Path(name).expanduser().absolute()).is_dir():
        if name.startswith(("/", ".", "~")):
            raise StartupError(f"--speculative-config: there is no folder {name}")
        folder = download_metadata(name, hub)
        if weights:
            download_weights(name, _weight_file_names(folder), hub._replace(revision=folder.name))
    config = Config(read_json(folder / "config.json"), f"{name}: config.json")
    drafter = describe_eagle3(config, spec, checkpoint.config.count("num_hidden_layers", len(spec.blocks)))
    for file in weight_files(folder) if weights else ():
        map_safetensors(file, "numpy")
    return replace(checkpoint, drafter=replace(drafter, fp8_head=speculation.fp8_head), drafter_folder=folder)


def inspect_checkpoint(settings: EngineSettings) -> Checkpoint:
    """Refuse all that can be refused at once: weight files are checked if they are here, and not fetched."""
    is_local = Path(settings.model).expanduser().exists()
    if is_local and settings.revision:
        raise StartupError(f"--revision is for a Hugging Face name, and {settings.model} is on this machine")
    return open_model(settings, weights=is_local)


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


def _refuse_adapter(model: str | Path, folder: Path) -> None:
    """A merged model may keep its adapter's file, and an adapter may keep its model's config."""
    has_model = any((folder / name).exists() for name in (_INDEX_FILE, _SINGLE_FILE))
    is_unfetched_model = (folder / "config.json").exists() and not Path(model).expanduser().is_dir()
    if (folder / "adapter_config.json").exists() and not has_model and not is_unfetched_model:
        raise StartupError(
            f"{model} is a LoRA adapter, not a whole model; merge it into its base, and serve that folder: "
            "peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload()"
            ".save_pretrained(FOLDER), then copy the base's tokenizer files there"
        )


def _weight_file_names(folder: Path) -> tuple[str, ...]:
    if not (folder / _INDEX_FILE).exists():
        return (_SINGLE_FILE,)
    names = list(Config(read_json(folder / _INDEX_FILE), _INDEX_FILE).section("weight_map").fields.values())
    for name in names:
        if not isinstance(name, str) or "/" in name or not name.endswith(".safetensors"):
            raise StartupError(f"{_INDEX_FILE} lists {name!r}, which is not a safetensors file beside it")
    return tuple(sorted(set(names)))


def _read_folder(folder: Path, overrides: Mapping[str, Any] | None) -> Checkpoint:
    def optional(name: str) -> Config:
        return Config(read_json(folder / name, required=False), name)

    config = text_config(Config(read_json(folder / "config.json")), overrides)
    spec = describe(config)
    more_stop_ids = []
    if config.get("model_type").startswith(_CHATML_FAMILIES):
        added = optional("tokenizer.json").get("added_tokens", [])
        more_stop_ids = [token["id"] for token in added if token["content"] == _END_OF_TURN]
    quantization = read_quantization(config, optional("hf_quant_config.json"), spec.spellings)
    generation = optional("generation_config.json")
    return _assemble(str(folder), config, spec, generation, quantization, more_stop_ids)


def _from_gguf(gguf: Gguf, location: str, overrides: Mapping[str, Any] | None) -> Checkpoint:
    gguf = text_model_of(gguf)
    config, generation = text_config(config_of(gguf), overrides), generation_config_of(gguf)
    checkpoint = _assemble(location, config, describe(config), generation, gguf_quantization(gguf), [])
    return replace(checkpoint, gguf=gguf)


def _assemble(
    location: str,
    config: Config,
    spec: ModelSpec,
    generation: Config,
    quantization: Quantization,
    more_stop_ids: list[int],
) -> Checkpoint:
    stop_ids = _stop_ids(config) + _stop_ids(generation) + more_stop_ids
    return Checkpoint(
        location=location,
        config=config,
        spec=spec,
        quantization=quantization,
        generation_config=dict(generation.fields),
        model_type=config.get("model_type"),
        vocab_size=spec.vocab_size,
        max_positions=max(config.count("max_position_embeddings"), spec.extended_positions),
        stop_token_ids=tuple(each for each in dict.fromkeys(stop_ids) if each < spec.vocab_size),
    )


def _stop_ids(config: Config) -> list[int]:
    value = config.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(each) is int and each >= 0 for each in ids):
        raise config.refusal("eos_token_id", "must hold token ids")
    return list(ids)
