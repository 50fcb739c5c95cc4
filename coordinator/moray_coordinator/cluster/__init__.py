"""Ray places and starts the ranks. No token passes through it."""
