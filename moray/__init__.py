"""Moray: an inference server for hybrid Mamba-2 and mixture-of-experts models."""

__version__ = "0.1.0"
