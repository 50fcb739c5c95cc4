"""Whose call is being served, so that what one API key leaves behind is hidden from the others."""

import hashlib
from contextvars import ContextVar

# The number of the call's API key, or empty where the server has fewer than two.
caller: ContextVar[str] = ContextVar("caller", default="")


def own_cache_salt(salt: str) -> str:
    """No salt that one key's holder chooses can equal another's."""
    if number := caller.get():
        return f"{number}:{hashlib.sha256(salt.encode()).hexdigest()}"
    return salt
