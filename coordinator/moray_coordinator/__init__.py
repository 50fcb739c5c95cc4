"""Internal: front ends, validation, text handling, routing and the Ray cluster."""
