"""EAGLE-3 against the `speculators` package."""
