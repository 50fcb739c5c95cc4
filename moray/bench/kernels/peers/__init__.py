"""Other projects' kernels, called as their users call them. Each is imported only when it is timed."""

from collections.abc import Callable

from moray.bench.kernels.cell import PeerResult
from moray.bench.kernels.checks import MismatchError

NOT_INSTALLED = "not installed"
_PACKAGES = ("flashinfer", "humming", "vllm")


def attempt(measure: Callable[..., float], *arguments: object) -> PeerResult:
    """A peer's time, or why it has none. Peers raise all kinds of errors, and none may end the run."""
    try:
        return measure(*arguments)
    except MismatchError as mismatch:
        return f"wrong: {mismatch}"
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _PACKAGES:
            return NOT_INSTALLED
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"refused: {reason}"
