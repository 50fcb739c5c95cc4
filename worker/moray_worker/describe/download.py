"""Fetch from the Hugging Face Hub only the files that Moray reads."""

import glob
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import structlog

from moray_worker.contract.errors import StartupError
from moray_worker.contract.settings import HubOptions

_log = structlog.get_logger(__name__)

_METADATA_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


def download_metadata(repository: str, hub: HubOptions) -> Path:
    """The snapshot's folder, which is named for its commit."""
    from huggingface_hub import errors

    with hub_errors(repository):
        try:
            return _snapshot(repository, _METADATA_FILES, hub, shows_bars=False)
        except errors.LocalEntryNotFoundError as error:
            # Another program may have filled the cache, with only the files that it reads.
            if (folder := cached_folder(repository, ("config.json",), hub)) is None:
                raise
            _log.warning("using the cached files, though some are missing", cause=_one_line(error))
            return folder


def download_weights(repository: str, files: tuple[str, ...], hub: HubOptions) -> Path:
    """`hub` names a commit, whose files never change, so the Hub is not asked about those that are here."""
    if folder := cached_folder(repository, files, hub):
        return folder
    _log.info("downloading weights", model=repository, files=len(files))
    with hub_errors(repository):
        return _snapshot(repository, files, hub, shows_bars=sys.stderr.isatty())  # They would break up JSON.


def cached_folder(repository: str, files: tuple[str, ...], hub: HubOptions) -> Path | None:
    """The snapshot's folder, if all of `files` are in it."""
    from huggingface_hub import try_to_load_from_cache

    paths = [try_to_load_from_cache(repository, name, hub.folder, hub.revision) for name in files]
    if paths and all(isinstance(path, str) for path in paths):
        return Path(str(paths[0])).parents[files[0].count("/")]
    return None


def _snapshot(repository: str, files: tuple[str, ...], hub: HubOptions, *, shows_bars: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    patterns, bars = [glob.escape(name) for name in files], None if shows_bars else Hidden
    folder = snapshot_download(
        repository, revision=hub.revision, cache_dir=hub.folder, allow_patterns=patterns, tqdm_class=bars
    )
    return Path(folder)


@contextmanager
def hub_errors(repository: str) -> Iterator[None]:
    """Turn whatever the Hub's client raises into one line."""
    from huggingface_hub import errors

    try:
        yield
    except StartupError:
        raise
    except errors.GatedRepoError:
        raise StartupError(
            f"{repository} is gated: accept its terms on Hugging Face, then set HF_TOKEN"
        ) from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise StartupError(
            f"{repository} is neither a folder nor a Hugging Face model (a private one needs HF_TOKEN)"
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{repository} has no such branch, tag or commit; check --revision") from None
    except errors.LocalEntryNotFoundError as error:
        raise StartupError(
            f"{repository} is not a folder, is not wholly in the Hugging Face cache, and cannot be fetched: "
            + _one_line(error.__cause__ or error)
        ) from None
    except Exception as error:  # The Hub's transports share no base class.
        raise StartupError(f"cannot download {repository}: {_one_line(error)}") from error


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:600] or type(error).__name__
