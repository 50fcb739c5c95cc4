"""The CUDA backend: sources, their build cache, and the launchers."""
