"""Runs plans on a device: buffers, graphs, sampling and memory."""
