"""Reads tensors: where they are stored, and how they are encoded."""
