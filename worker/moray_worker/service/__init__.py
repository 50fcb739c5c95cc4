"""Connects an engine to its other ranks and to the coordinator."""
