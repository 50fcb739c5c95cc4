"""Runs one step on a device."""
