"""Grammars. llguidance runs outside the rank, so that no grammar can crash or stall it."""
