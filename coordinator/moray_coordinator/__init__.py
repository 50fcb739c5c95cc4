"""Internal: front ends, validation, text handling, routing and the Ray cluster."""

__version__ = "0.1.0"
