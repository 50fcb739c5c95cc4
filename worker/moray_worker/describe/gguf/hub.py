"""Find the GGUF file that `REPO:Q4_0` means on the Hugging Face Hub."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from moray_worker.contract.errors import StartupError
from moray_worker.contract.settings import HubOptions
from moray_worker.describe.download import cached_folder, download_weights, hub_errors
from moray_worker.describe.gguf.files import PART_SUFFIX, Gguf, part_names, read_gguf, read_gguf_through

_HEADER_BLOCK_BYTES = 4 << 20


def open_hub_gguf(model: str, hub: HubOptions, *, weights: bool) -> tuple[Gguf, Path | None, str]:
    """The header, the local file and the commit. Without `weights`, a file that is not cached stays away."""
    from huggingface_hub import HfApi, HfFileSystem, errors

    repository, _, tag = model.partition(":")
    with hub_errors(repository):
        try:
            info = HfApi().model_info(repository, revision=hub.revision, timeout=10)
        except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception as error:  # Offline, or the Hub cannot be reached. Its transports share no base.
            if cached := _open_cached(repository, tag, hub):
                return cached
            raise errors.LocalEntryNotFoundError(tag) from error
        name = choose_file(repository, tag, (each.rfilename for each in info.siblings or ()))
        parts, commit = tuple(part_names(name)), str(info.sha)
        hub = hub._replace(revision=commit)
        if not weights and not cached_folder(repository, parts, hub):
            opener = partial(HfFileSystem().open, revision=commit, block_size=_HEADER_BLOCK_BYTES)
            return read_gguf_through(opener, f"{repository}/{name}"), None, commit
    path = download_weights(repository, parts, hub) / name
    return read_gguf(str(path)), path, commit


def _open_cached(repository: str, tag: str, hub: HubOptions) -> tuple[Gguf, Path, str] | None:
    from huggingface_hub import constants

    cache = Path(hub.folder or constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    # The newest snapshot may hold only another of the repository's files.
    for snapshot in sorted(cache.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime):
        names = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf")]
        if hub.revision in (None, "main", snapshot.name) and _matching(tag, _models(names)):
            path = snapshot / choose_file(repository, tag, names)
            return read_gguf(str(path)), path, snapshot.name
    return None


def choose_file(repository: str, tag: str, files: Iterable[str]) -> str:
    """`tag` is a file's name, or the end of it without `.gguf`, in either case."""
    models = _models(files)
    matches = _matching(tag, models)
    if len(matches) == 1:
        return matches[0]
    if not models:
        raise StartupError(f"{repository} holds no GGUF model; leave out :{tag}")
    problem = "several files" if matches else "no file"
    choices = ", ".join(matches or models)
    raise StartupError(f"{repository} has {problem} for {tag!r}; after the colon, name one of {choices:.900}")


def _models(files: Iterable[str]) -> list[str]:
    """One name for each model: its first part. Vision projectors are not models."""
    return sorted({part_names(name)[0] for name in files if name.endswith(".gguf") and "mmproj" not in name})


def _matching(tag: str, models: list[str]) -> list[str]:
    if tag in models:
        return [tag]
    ending = re.compile(rf"(^|[-./_]){re.escape(tag)}\.gguf$", re.IGNORECASE)
    return [name for name in models if ending.search(PART_SUFFIX.sub(".gguf", name))]
