"""One GPU: its limits, and the kernels loaded for it."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import tvm_ffi

from moray_kernels.cuda import build
from moray_kernels.cuda.host import check_card
from moray_kernels.options import KernelError

_SMALLEST_SHARED_BYTES = 100 * 1024  # an RTX 4090's or A5000's, for each multiprocessor
_RESERVED_SHARED_BYTES = 1024  # by the system, for each block


class Card:
    def __init__(self, device: torch.device, portable: bool) -> None:
        properties = torch.cuda.get_device_properties(device)
        check_card(properties.name, (properties.major, properties.minor))
        self.device = device
        self.name: str = properties.name
        self.multiprocessors: int = properties.multi_processor_count
        self.l2_bytes: int = properties.L2_cache_size
        self.architecture = build.architecture_of((properties.major, properties.minor), portable)
        self.has_copy_engine = properties.major >= 9 and not portable
        self._shared_bytes = (
            _SMALLEST_SHARED_BYTES if portable else properties.shared_memory_per_multiprocessor
        )
        self._paths: dict[str, Path] = {}
        self._functions: dict[str, Callable[..., Any]] = {}

    @property
    def is_hopper(self) -> bool:
        return self.architecture == "sm_90a"

    def shared_bytes(self, resident_blocks: int = 1) -> int:
        """What each block may take, if that many are to share a multiprocessor."""
        return int(self._shared_bytes // resident_blocks - _RESERVED_SHARED_BYTES)

    def build(self, progress: Callable[[str], None] = lambda _: None) -> dict[str, Path]:
        """The libraries' files, compiled now if the cache lacks them."""
        self._paths = self._paths or build.build_all(self.architecture, progress)
        return self._paths

    @cached_property
    def _libraries(self) -> dict[str, Any]:
        return {name: tvm_ffi.load_module(str(path)) for name, path in self.build().items()}

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the card, the compiler and any source."""
        libraries = [path.name for path in self.build().values()]
        return f"{self.name} {self.multiprocessors} {self._shared_bytes} {torch.__version__} {libraries}"

    def run(self, kernel: str, *arguments: Any) -> Any:
        """Launch on the current stream. Bad shapes, strides and types are refused before the launch."""
        if kernel not in self._functions:
            library = next(
                library for library in self._libraries.values() if library.implements_function(kernel)
            )
            self._functions[kernel] = library.get_function(kernel)
        try:
            return self._functions[kernel](*arguments)
        except ValueError as error:
            raise KernelError(f"{kernel}: {error}") from None
