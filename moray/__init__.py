"""Moray: an inference server for hybrid Mamba-2 and mixture-of-experts models. This is its client."""

from moray._client import AsyncClient, Client
from moray._messages import Completion, ModelInfo, MorayError, ToolCall, Usage
from moray_coordinator import __version__

__all__ = [
    "AsyncClient",
    "Client",
    "Completion",
    "ModelInfo",
    "MorayError",
    "ToolCall",
    "Usage",
    "__version__",
]
