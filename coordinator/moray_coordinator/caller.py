"""Whose call is being served. What one API key leaves behind is hidden from the others."""

import hashlib
from collections.abc import Mapping
from contextvars import ContextVar

# The number of the call's API key, or empty where the server has fewer than two.
caller: ContextVar[str] = ContextVar("caller", default="")
# The headers by which the call names the trace that it is part of.
trace_headers: ContextVar[Mapping[str, str] | None] = ContextVar("trace_headers", default=None)


def own_cache_salt(salt: str) -> str:
    """No salt that one key's holder chooses can equal another's."""
    if number := caller.get():
        return f"{number}:{hashlib.sha256(salt.encode()).hexdigest()}"
    return salt
