"""Moray: an inference server for hybrid Mamba-2 and mixture-of-experts models. This is its Python API."""

from moray._client import AsyncClient, Client
from moray._messages import Completion, ModelInfo, MorayError, ToolCall, Usage
from moray.offline.llm import LLM
from moray.offline.outputs import CompletionOutput, RequestOutput
from moray.offline.params import SamplingParams, StructuredOutputsParams
from moray_coordinator import __version__

__all__ = [
    "LLM",
    "AsyncClient",
    "Client",
    "Completion",
    "CompletionOutput",
    "ModelInfo",
    "MorayError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "ToolCall",
    "Usage",
    "__version__",
]
