"""Conversations going in, and reasoning and tool calls coming out."""
