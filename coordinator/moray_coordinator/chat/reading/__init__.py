"""Reads replies as they come, in time proportional to their length."""
