"""The error that stops a start."""


class StartupError(Exception):
    """Moray cannot start. The message is one line that names the cause, shown to the user as it is."""


class TooLittleMemory(StartupError):
    """The start adds to it how the memory was to be divided."""
