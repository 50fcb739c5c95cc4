"""Every setting of a server, read from flags, `MORAY_*` variables and a file, in that order."""

import ipaddress
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from moray_coordinator.config_file import read_config
from moray_coordinator.vllm_flags import FIXED_FLAGS, IDLE_FLAGS, flag_of, from_vllm, refusal_of
from moray_worker.contract.errors import StartupError
from moray_worker.contract.settings import EngineSettings, JsonObject


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _as_words(given: Any) -> Any:
    """From a list, from JSON as vLLM takes it, or from text with commas."""
    given = _as_list(given)
    if not isinstance(given, list) or not all(isinstance(each, str) for each in given):
        return given
    text = " ".join(given)
    return json.loads(text) if re.match(r'\[\s*["\]]', text) else text.replace(",", " ").split()


Names = Annotated[list[str], BeforeValidator(_as_list)]
Keys = Annotated[list[SecretStr], BeforeValidator(_as_list)]
Words = Annotated[list[str], BeforeValidator(_as_words)]

MAX_REPLICAS = 256
RESPONSE_STORE_MIB = 256


class ServerSettings(BaseSettings, EngineSettings):
    """A field without a docstring is for Moray's own tests, and gets no flag."""

    model_config = SettingsConfigDict(env_prefix="MORAY_", env_ignore_empty=True, enable_decoding=False)

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The HTTP port. 0 picks a free one."""
    grpc_port: int = Field(default=50051, ge=0, le=65535)
    """The gRPC port. 0 picks a free one, as does the default when it is taken."""
    grpc: bool = False
    """Serve gRPC on `--port`, and no HTTP."""
    published_host: str | None = None
    """In a container: the address on which its ports are published."""
    published_grpc_port: int | None = Field(default=None, ge=1, le=65535)
    """In a container: the gRPC port that is published."""
    root_path: str = Field(default="", pattern=r"^[\w./~-]*$")
    """Serve the HTTP routes under this path too, for a proxy."""
    served_model_name: Names = []
    """The names that requests may use. Replies use the first. Default: the model's."""
    tokenizer: str | None = None
    """A folder or Hugging Face name to take the tokenizer and chat template from."""
    chat_template: str | None = None
    """A Jinja chat template: a file, or its text."""
    reasoning_parser: Literal[
        "auto",
        "none",
        "openai_gptoss",
        "nemotron_v3",
        "nano_v3",
        "super_v3",
        "ultra_v3",
        "qwen3",
        "deepseek_r1",
    ] = "auto"
    """`auto` follows the chat template. The last six all mean think tags."""
    tool_call_parser: Literal[
        "auto",
        "openai",
        "hermes",
        "granite4",
        "qwen3_json",
        "qwen3_coder",
        "qwen3_xml",
        "nemotron_json",
        "llama3_json",
        "llama4_json",
    ] = "auto"
    """The format of tool calls. `auto` follows the chat template."""
    generation_config: str = "auto"
    """Whose sampling defaults: `auto` (the model's), `vllm` (none) or a folder's."""
    override_generation_config: JsonObject = {}
    """Sampling defaults that outweigh those, such as `{"temperature": 0.6}`."""
    default_chat_template_kwargs: JsonObject = {}
    """Default template variables, such as `{"enable_thinking": false}`."""
    response_store_mib: int = Field(default=RESPONSE_STORE_MIB, ge=0)
    """Memory for stored responses, in MiB. 0 stores none."""
    seed: int | None = None
    """Seeds the seeds of requests that have none."""
    data_parallel_size: int = Field(default=1, ge=1, le=MAX_REPLICAS)
    """Replicas of the model. `moray scale` changes it."""
    ray_address: str | None = Field(default=None, min_length=1)
    """Run on this Ray cluster: its head's `HOST:PORT`, or `auto`. Default: a private Ray."""
    api_key: Keys = Field(default=[], min_length=1, validate_default=False)
    """The key that HTTP and gRPC calls must carry, or several. Clients send the same setting."""
    admin_key: SecretStr | None = None
    """The key that `moray scale` and `moray reload` need."""
    allowed_origins: Words = []
    """The web pages that may call, such as `https://chat.example.com`, or `*`."""
    allowed_methods: Words = ["*"]
    """The methods that those pages may use."""
    allowed_headers: Words = ["*"]
    """The headers that those pages may send."""
    allow_credentials: bool = False
    """Let those pages send cookies."""
    allowed_hosts: Words = []
    """The names that a proxy may put in `Host`, such as `*.example.com`."""
    ssl_certfile: Path | None = None
    """A PEM certificate chain. With it, both ports speak only TLS."""
    ssl_keyfile: Path | None = None
    """The certificate's PEM key, unless it is in the same file."""
    shutdown_timeout: float = Field(default=30, ge=0)
    """Seconds that open requests get when the server or a replica is drained."""
    failover_timeout_seconds: float = Field(default=300, ge=0)
    """How long a request waits while every replica is restarting."""
    max_concurrent_requests: int = Field(default=16384, ge=1)
    """Most requests running and waiting together. More are refused."""
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    """`priority` admits waiting requests by their `priority`, lowest first."""
    rank_timeout_seconds: float = Field(default=8, ge=1)
    """A rank that is silent for this long counts as dead."""
    step_timeout_seconds: float = Field(default=300, ge=1)
    """A replica whose step takes this long counts as dead."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug` adds each request's start and end, and the kernels' timings."""
    enable_log_requests: bool = False
    """Log each request's start and end, with sizes and times but no text."""
    disable_log_stats: bool = False
    """Log no throughput line."""
    otlp_traces_endpoint: str | None = Field(default=None, min_length=1)
    """An OpenTelemetry collector, to be sent a span for each reply."""

    # Puts every rank on one card, which checks the NCCL path where there is no second card. It is slow.
    share_one_gpu: bool = False
    # What the log says of vLLM's flags.
    notes: list[str] = []

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size

    @property
    def is_on_loopback(self) -> bool:
        host = self.published_host or self.host
        try:
            return ipaddress.ip_address(host.strip("[]")).is_loopback
        except ValueError:
            return host.lower() == "localhost"

    def for_engine(self, **resolved: Any) -> EngineSettings:
        return EngineSettings(**self.model_dump(include=set(EngineSettings.model_fields)) | resolved)


SWITCHES = [
    *(name for name, field in ServerSettings.model_fields.items() if field.annotation is bool),
    *(name for name, (takes_value, _) in IDLE_FLAGS.items() if not takes_value),
]
_KNOWN = [*ServerSettings.model_fields, *IDLE_FLAGS, *FIXED_FLAGS]
_PROBLEMS_OF_KEYS = {"missing": "is missing", "extra_forbidden": "is not supported: leave it out"}


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> ServerSettings:
    """One error names everything that is wrong."""
    from_file = read_config(config, SWITCHES) if config else {}
    from_environment = EnvSettingsSource(ServerSettings)()

    def source_of(name: str) -> str:
        if name in flags:
            return flag_of(name)
        return f"MORAY_{name.upper()}" if name in from_environment else f"{name} in {config}"

    given = {**from_file, **from_environment, **flags}
    values, problems = from_vllm({name: value for name, value in given.items() if name in _KNOWN})
    # What follows a name may be a key, as in `api-key:secret`.
    for name in (re.split(r"\W", name)[0] for name in given if name not in _KNOWN):
        problems.append(refusal_of(name, [*_KNOWN, *(f"no_{each}" for each in SWITCHES)], source_of(name)))
    try:
        settings = ServerSettings(**values)
    except ValidationError as error:
        problems += [_describe(each, source_of(str(each["loc"][0]))) for each in error.errors()]
    if problems:
        raise StartupError("; ".join(dict.fromkeys(problems)))
    return settings


def _describe(problem: Mapping[str, Any], source: str) -> str:
    if problem["loc"][0] == "speculative_config":
        source += "".join(f": {key!s:.60}" for key in problem["loc"][1:2])
        if problem["type"] in _PROBLEMS_OF_KEYS:
            return f"{source} {_PROBLEMS_OF_KEYS[problem['type']]}"
        if problem["type"] == "value_error":
            return f"{source}: {problem['ctx']['error']}"
    if problem["type"] == "missing":
        return "name a model: a checkpoint folder, a GGUF file or a Hugging Face name"
    if problem["loc"][0].endswith("_key") or isinstance(problem["input"], dict):  # A key may be inside.
        return f"{source} must be text"
    if problem["type"] == "literal_error":
        return f"{source} is {problem['input']!r}, which is not supported: use {problem['ctx']['expected']}"
    return f"{source} is {problem['input']!r}: {problem['msg'].replace('Input', 'it', 1)}"
