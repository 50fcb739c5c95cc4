"""A gRPC channel whose every call carries a key."""

import functools
from typing import Any


class KeyedChannel:
    """For making stubs. gRPC's call credentials need TLS, and its interceptors slow every message."""

    def __init__(self, channel: Any, key: str | None) -> None:
        self._channel = channel
        self._metadata = (("authorization", f"Bearer {key}"),) if key else None

    def __getattr__(self, kind: str) -> Any:
        def make_method(*arguments: Any, **options: Any) -> Any:
            method = getattr(self._channel, kind)(*arguments, **options)
            return functools.partial(method, metadata=self._metadata)

        return make_method
