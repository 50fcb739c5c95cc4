"""The settings that a replica needs. Where vLLM has a flag, the name and values are vLLM's."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from moray_worker.contract.speculation import Speculation

MAX_TOP_LOGPROBS = 20
PAGE_TOKENS = 16


def _from_json(given: Any) -> Any:
    return json.loads(given) if isinstance(given, str) else given


JsonObject = Annotated[dict[str, Any], BeforeValidator(_from_json)]

WeightFormatFlag = Literal[
    "mxfp4",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mixed",
    "fp8",
    "compressed-tensors",
    "gptq",
    "gptq_marlin",
    "awq",
    "awq_marlin",
    "moe_wna16",
    "gguf",
    "q4_0",
    "q4_k",
    "q8_0",
]


class HubOptions(NamedTuple):
    revision: str | None = None
    folder: Path | None = None  # In place of the Hub's own cache.


class EngineSettings(BaseModel):
    """How to load and run one model. `None` leaves a value to the engine. Docstrings are the flags' help."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    model: str = Field(min_length=1)
    """A checkpoint folder, a GGUF file or a Hugging Face name."""
    revision: str | None = Field(default=None, min_length=1)
    """A Hugging Face model's branch, tag or commit. It is resolved once, at the start."""
    download_dir: Path | None = None
    """Where Hugging Face models are kept. Default: the cache under `HF_HOME`."""
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = "auto"
    """`dummy` makes random weights, and needs only the config."""
    quantization: WeightFormatFlag | None = None
    """The weight format to expect. It is read from the checkpoint; a mismatch is refused.

    Dummy weights of a plain model are made in `fp8`, `gptq`, `q4_0`, `q4_k` or `q8_0` if asked.
    """
    hf_overrides: JsonObject = {}
    """Fields that replace config.json's, as JSON. YaRN in `rope_parameters` extends the context."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses GPUs if there are any."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of activations. `auto` is bfloat16 on a GPU and float32 on CPU."""
    fp8_activations: bool = True
    """On Hopper, round large steps' activations to FP8 for FP8 matrices and caches."""
    tensor_parallel_size: int = Field(default=1, ge=1, le=64)
    """Ranks that share one copy of the model, one GPU each."""

    max_model_len: int | None = Field(default=None, ge=2, le=2**24)
    """Most tokens in a sequence, prompt and output together.

    Default: the model's limit, lowered to what the KV cache holds.
    """
    allow_long_max_model_len: bool = False
    """Let `--max-model-len` pass the model's own limit, where replies get worse."""
    max_num_seqs: int | None = Field(default=None, ge=1, le=2**14)
    """Most sequences that run at once. Default: 512 on a GPU and 32 on CPU, lowered to fit."""
    max_num_batched_tokens: int | None = Field(default=None, ge=1, le=2**20)
    """Most tokens in one step.

    Default: 8192 on a GPU, lowered to fit, or 16384 with memory to spare; of those, at most 4096 are prompt
    tokens while other requests are decoding. 512 on CPU.
    """
    kv_cache_tokens: int | None = Field(default=None, ge=16, le=2**34)
    """Tokens that the KV cache holds, rounded up to pages of 16. Default: from free memory."""
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8", "fp8_e4m3"] = "auto"
    """The type of cached keys and values.

    `auto` is FP8 on a GPU if the checkpoint asks for it, and otherwise the type of activations.
    """
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    """The share of each GPU's memory that a rank may use."""
    gpu_memory_limit_gib: float | None = Field(default=None, gt=0)
    """Treat each GPU as if it had only this many GiB of memory."""
    batch_invariant: bool = False
    """Give a request the same tokens and logprobs, bit for bit, whatever else is running.

    It needs a GPU, and costs some speed.
    """
    enforce_eager: bool = False
    """Run every step without CUDA graphs."""
    disable_custom_all_reduce: bool = False
    """Add the ranks' terms with NCCL, and do not try peer memory."""
    portable_kernels: bool = False
    """Use the kernels for sm_80 even on a newer card."""

    mamba_backend: Literal["moray", "flashinfer"] = "moray"
    """Whose kernel updates the Mamba state in decode."""
    mamba_ssu_algorithm: Literal["auto", "simple", "vertical", "horizontal", "deferred"] = "auto"
    """The algorithm of the one-token state update."""
    mamba_ssm_cache_dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """The type of the stored SSM state. `auto` is float32."""
    enable_mamba_cache_stochastic_rounding: bool = False
    """Round a 16-bit SSM state stochastically, so that small updates add up."""
    mamba_cache_philox_rounds: int = Field(default=0, ge=0, le=16)
    """Philox rounds for stochastic rounding. 0 means the usual 10."""

    enable_prefix_caching: bool = True
    """Reuse the work on a prefix that an earlier request shared."""
    mamba_cache_mode: Literal["none", "align", "all"] = "align"
    """`none` turns prefix caching off. The other two mean the same."""
    cpu_cache_size: float = Field(default=0, ge=0, le=4096)
    """GiB of pinned host memory, for each replica, that keep prefixes evicted from the GPU."""

    speculative_config: Annotated[Speculation | None, BeforeValidator(_from_json)] = None
    """Speculative decoding, as JSON, such as `{"method": "ngram", "num_speculative_tokens": 4}`."""

    routing: Literal["model", "uniform"] = "model"
    """`uniform` runs the router and then picks experts at random. For benchmarks only."""

    @property
    def hub(self) -> HubOptions:
        return HubOptions(self.revision, self.download_dir and self.download_dir.expanduser().absolute())
