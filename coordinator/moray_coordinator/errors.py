"""The ways in which one request fails. Each front end maps them to its own status codes."""


class RequestError(Exception):
    """The message is shown to the client."""


class InvalidRequest(RequestError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field


class UnknownModel(InvalidRequest):
    """The call names a model that is not served here."""


class Overloaded(RequestError):
    """Too many requests are open."""


class Unavailable(RequestError):
    """No replica can run the request now."""


class GenerationFailed(RequestError):
    """The engine failed this request alone."""
