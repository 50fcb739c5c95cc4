"""Logging for every Moray process: to standard error, readable on a terminal and JSON otherwise."""

import logging
import sys
from typing import Any

import structlog
from structlog.typing import Processor


def configure_logging(level: str = "info", readable: bool | None = None) -> None:
    """Sets up structlog for this process; modules then call `structlog.get_logger()`.

    A rank's standard error is a pipe, so its parent passes on its own `readable`.
    """
    if readable is None:
        readable = sys.stderr.isatty()
    processors: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
    ]
    if readable:
        processors += [
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            # Rich tracebacks print local variables, which would put prompts in the log.
            structlog.dev.ConsoleRenderer(
                exception_formatter=structlog.dev.plain_traceback, repr_native_str=True, sort_keys=False
            ),
        ]
    else:
        processors += [
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=_current_stderr,
    )
    kernels = logging.getLogger("moray_kernels")
    kernels.setLevel(level.upper())
    kernels.handlers, kernels.propagate = [_ToStructlog()], False


class _ToStructlog(logging.Handler):
    """The kernels use the standard library's logging, since they also serve programs that are not Moray."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().log(record.levelno, "kernels", detail=record.getMessage())


def _current_stderr(*_: Any) -> structlog.WriteLogger:
    # Looked up for each line, because a progress display replaces sys.stderr while it is shown.
    return structlog.WriteLogger(sys.stderr)
