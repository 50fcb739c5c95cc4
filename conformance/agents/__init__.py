"""Coding agents, set up as docs/agents.md says, against a live Moray."""
