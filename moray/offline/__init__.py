"""Generating with no server to run: `moray.LLM`, and batch files."""
