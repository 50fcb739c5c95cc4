"""Every setting of a server, read from flags, `MORAY_*` variables and a file, in that order."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from moray_coordinator.vllm_flags import IDLE_FLAGS, from_vllm
from moray_worker.contract.errors import StartupError
from moray_worker.contract.settings import EngineSettings

Names = Annotated[
    list[str], NoDecode, BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]

MAX_REPLICAS = 256


class ServerSettings(BaseSettings, EngineSettings):
    """A field without a description is for Moray's own tests, and gets no flag."""

    model_config = SettingsConfigDict(
        env_prefix="MORAY_", env_ignore_empty=True, extra="forbid", allow_inf_nan=False
    )

    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The HTTP port. 0 picks a free one.")
    grpc_port: int = Field(
        default=50051,
        ge=0,
        le=65535,
        description="The gRPC port. 0 picks a free one, as does the default when it is taken.",
    )
    grpc: bool = Field(default=False, description="Serve gRPC on `--port`, and no HTTP.")
    served_model_name: Names = Field(
        default=[],
        description="The names that requests may use. Replies use the first. Default: the model's.",
    )
    tokenizer: str | None = Field(
        default=None,
        description="A folder or Hugging Face name to take the tokenizer and chat template from.",
    )
    chat_template: str | None = Field(default=None, description="A Jinja chat template: a file, or its text.")
    reasoning_parser: Literal[
        "auto", "none", "openai_gptoss", "nemotron_v3", "nano_v3", "qwen3", "deepseek_r1"
    ] = Field(
        default="auto", description="`auto` follows the chat template. The last four all mean think tags."
    )
    tool_call_parser: Literal["auto", "openai", "hermes", "granite4", "qwen3_coder", "qwen3_xml"] = Field(
        default="auto", description="`openai` means Harmony. The others all read both kinds of tagged call."
    )
    generation_config: str = Field(
        default="auto",
        description="Whose sampling defaults: `auto` (the model's), `vllm` (none) or a folder's.",
    )
    seed: int | None = Field(default=None, description="Seeds the seeds of requests that have none.")
    data_parallel_size: int = Field(
        default=1, ge=1, le=MAX_REPLICAS, description="Replicas of the model. `moray scale` changes it."
    )
    ray_address: str | None = Field(
        default=None,
        min_length=1,
        description="Run on this Ray cluster: its head's `HOST:PORT`, or `auto`. Default: a private Ray.",
    )
    api_key: SecretStr | None = Field(
        default=None,
        description="The key that HTTP and gRPC calls must carry. Clients send the same setting.",
    )
    admin_key: SecretStr | None = Field(
        default=None, description="The key that `moray scale` needs. Without one, scaling is off."
    )
    ssl_certfile: Path | None = Field(
        default=None, description="A PEM certificate chain. With it, both ports speak only TLS."
    )
    ssl_keyfile: Path | None = Field(
        default=None, description="The certificate's PEM key, unless it is in the same file."
    )
    shutdown_timeout: float = Field(
        default=30,
        ge=0,
        description="Seconds that open requests get when the server or a replica is drained.",
    )
    failover_timeout_seconds: float = Field(
        default=300, ge=0, description="How long a request waits while every replica is restarting."
    )
    max_concurrent_requests: int = Field(
        default=16384, ge=1, description="Most requests running and waiting together. More are refused."
    )
    rank_timeout_seconds: float = Field(
        default=8, ge=1, description="A rank that is silent for this long counts as dead."
    )
    step_timeout_seconds: float = Field(
        default=300, ge=1, description="A replica whose step takes this long counts as dead."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="`debug` adds each request's start and end, and the kernels' timings."
    )

    # Puts every rank on one card, which checks the NCCL path where there is no second card. It is slow.
    share_one_gpu: bool = False
    # What the log says of vLLM's flags.
    notes: list[str] = []

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size

    def for_engine(self, **resolved: Any) -> EngineSettings:
        return EngineSettings(**self.model_dump(include=set(EngineSettings.model_fields)) | resolved)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> ServerSettings:
    from_file = _read_config(config) if config else {}
    from_environment = EnvSettingsSource(ServerSettings)()
    try:
        return ServerSettings(**from_vllm({**from_file, **from_environment, **flags}))
    except ValidationError as error:
        problem = error.errors()[0]
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        raise StartupError("name a model: a checkpoint folder, a GGUF file or a Hugging Face name")
    if name in flags:
        source = flag_of(name)
    elif name in from_environment:
        source = f"MORAY_{name.upper()}"
    else:
        source = f"{name} in {config}"
    if name.endswith("_key"):  # Its value must stay out of the log.
        raise StartupError(f"{source} must be text")
    raise StartupError(f"{source} is {problem['input']!r}: {problem['msg'].replace('Input', 'it', 1)}")


def _read_config(path: Path) -> dict[str, Any]:
    """Reads YAML, and so JSON too. Keys are flag names, with dashes or underscores."""
    try:
        raw = path.read_bytes()
        # YAML refuses a tab at the end of a line. JSON's detection knows every byte-order mark.
        lines = raw.decode(json.detect_encoding(raw)).split("\n")
        content = yaml.safe_load("\n".join(map(str.rstrip, lines)))
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise StartupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise StartupError(f"{path} must map setting names to values")
    values = {str(key).replace("-", "_"): value for key, value in content.items()}
    for name in values:
        if name not in ServerSettings.model_fields and name not in IDLE_FLAGS:
            similar = difflib.get_close_matches(name, ServerSettings.model_fields, n=1)
            hint = f"; did you mean {similar[0]}?" if similar else ""
            raise StartupError(f"{path} has the unknown setting {name!r}{hint}")
    return values
