"""One exact set of weights, and a request's tie to it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Version:
    location: str  # What a rank opens.
    commit: str | None = None  # Of a Hugging Face model.
    fingerprint: str | None = None  # Of local files. Dummy weights have neither.

    @property
    def identity(self) -> str:
        return self.commit or self.fingerprint or "dummy"


@dataclass(eq=False)
class VersionTie:
    """All the replies of one call share it, so that one version answers the whole call."""

    version: Version | None = None  # Set when the first of them reaches a replica.
    has_tokens: bool = False
    is_broken: bool = False  # It has tokens from weights that no replica will have again.
