"""Fetch from the Hugging Face Hub only the files that Moray reads."""

import glob
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog

from moray_worker.contract.errors import StartupError

_log = structlog.get_logger(__name__)

METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


def download(repository: str, files: tuple[str, ...], commit: str | None = None) -> Path:
    """Bring those of `files` that the repository has into the Hub's cache, and return their folder."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    # A commit's files never change. Offline, some releases of the Hub's client would still ask for its list.
    cached = [try_to_load_from_cache(repository, name, revision=commit) for name in files] if commit else []
    if cached and all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parents[files[0].count("/")]
    if not sys.stderr.isatty():
        disable_progress_bars()  # Bars would break up the JSON log.
    _log.info("fetching model files", model=repository, files=len(files))
    with hub_errors(repository):
        patterns = [glob.escape(name) for name in files]
        return Path(snapshot_download(repository, revision=commit, allow_patterns=patterns))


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
    except errors.LocalEntryNotFoundError:
        raise StartupError(
            f"{repository} is not a folder, is not wholly in the Hugging Face cache, and cannot be fetched"
        ) from None
    except Exception as error:  # The Hub's transports share no base class.
        raise StartupError(f"cannot download {repository}: {' '.join(str(error).split())}") from error
