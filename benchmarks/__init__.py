"""Measurements, some against other projects' kernels. Not part of the distribution."""
