"""Fixes which weights a model's name means, at the start and at each reload."""

import asyncio
import json
import os
import zlib
from dataclasses import replace
from typing import Any, Literal

import structlog

from moray_coordinator.coordinator import Coordinator
from moray_coordinator.model import ServedModel, load_served_model
from moray_coordinator.replicas.fleet import Fleet
from moray_coordinator.replicas.version import Version
from moray_coordinator.settings import ServerSettings
from moray_worker.contract.errors import StartupError
from moray_worker.describe.fingerprint import fingerprint
from moray_worker.describe.metadata import Checkpoint, inspect_checkpoint, open_model

log = structlog.get_logger()

_POLL_SECONDS = 0.05


def fix_version(settings: ServerSettings, checkpoint: Checkpoint) -> Version:
    """It may take long, since it downloads the weights or reads them."""
    has_weights = settings.load_format != "dummy"
    if checkpoint.commit is None:
        digest = fingerprint(checkpoint) if has_weights else None
        # A link may be pointed at newer weights. On a cluster, each node's may lead elsewhere.
        follows_links = not (settings.ray_address or checkpoint.gguf)
        location = os.path.realpath(checkpoint.location) if follows_links else checkpoint.location
        return Version(location, fingerprint=digest)
    location = settings.model  # On a cluster, each node fetches it into its own cache.
    if not settings.ray_address:
        location = open_model(settings.model_copy(update={"revision": checkpoint.commit})).location
    return Version(location, commit=checkpoint.commit)


def model_mark(settings: ServerSettings, checkpoint: Checkpoint, model: ServedModel) -> str:
    """It changes with the weights, the config and the handling of text, but not with the model's name."""
    has_weights = settings.load_format != "dummy"
    # A commit stays whole, since only then does --revision find it in the Hub's cache.
    weights = (checkpoint.commit or fingerprint(checkpoint)[:12]) if has_weights else "dummy"
    rest = [
        checkpoint.config.fields,
        checkpoint.quantization.method,
        checkpoint.commit and checkpoint.gguf and settings.model.partition(":")[2],  # Which of its files.
        model.tokenizer and model.tokenizer.definition,
        model.template and [model.template.source, model.template.named_tokens],
        model.prompts.template_arguments,
        sorted(model.validator.eos_token_ids),
        model.validator.defaults,
    ]
    return f"{weights}_{zlib.crc32(json.dumps(rest, sort_keys=True).encode()):08x}"


class Reloader:
    def __init__(
        self, settings: ServerSettings, checkpoint: Checkpoint, coordinator: Coordinator, fleet: Fleet
    ) -> None:
        self.state: Literal["", "fetching", "replacing", "done", "failed"] = ""
        self.failure = ""
        self._settings = settings
        self._checkpoint = checkpoint
        self._coordinator = coordinator
        self._fleet = fleet
        self._task: asyncio.Task[None] | None = None

    async def begin(self, model: str, revision: str) -> None:
        """Refuses what it can at once, and leaves the rest to a task. It supersedes an earlier reload."""
        if not self._fleet.has_served:
            raise StartupError("the server is still starting")
        named = {"model": model, "revision": revision or None} if model else {}
        settings = self._settings.model_copy(update=named | ({"revision": revision} if revision else {}))
        checkpoint = await asyncio.to_thread(self._check, settings)
        self.stop()
        self.state, self.failure = "fetching", ""
        self._task = asyncio.create_task(self._reload(settings, checkpoint))

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _reload(self, settings: ServerSettings, checkpoint: Checkpoint) -> None:
        try:
            version = await asyncio.to_thread(fix_version, settings, checkpoint)
            log.info("reloading", model=settings.model, checkpoint=version.identity)
            self.state = "replacing"
            self._fleet.change_to(version)
            while self._fleet.is_changing and self._fleet.version == version:
                await asyncio.sleep(_POLL_SECONDS)
            if self._fleet.version != version:
                raise StartupError(self._fleet.why_change_failed)
        except Exception as error:
            self.state, self.failure = "failed", str(error)
            log.error("reload failed", cause=self.failure, exc_info=not isinstance(error, StartupError))
        else:
            self.state, self._settings = "done", settings
            self._coordinator.model = replace(self._coordinator.model, source=settings.model)
            log.info("reloaded", model=settings.model, checkpoint=version.identity)

    def _check(self, settings: ServerSettings) -> Checkpoint:
        checkpoint = inspect_checkpoint(settings)
        old = _traits(self._checkpoint, self._coordinator.model)
        new = _traits(checkpoint, load_served_model(settings.model, checkpoint, settings))
        if changed := [name for name in new if new[name] != old[name]]:
            raise StartupError(
                f"{settings.model} differs in its {' and '.join(changed)}; "
                "a reload changes only the weights, so restart the server instead"
            )
        return checkpoint


def _traits(checkpoint: Checkpoint, model: ServedModel) -> dict[str, Any]:
    """All that the coordinator took from the model at its start."""
    return {
        "architecture": (checkpoint.spec, checkpoint.max_positions),
        "tokenizer": model.tokenizer and json.loads(model.tokenizer.definition),
        "chat template": model.template and model.template.source,
        "end tokens": set(model.validator.eos_token_ids),
        "sampling defaults": model.validator.defaults,
    }
