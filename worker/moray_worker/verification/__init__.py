"""`moray verify`: a model's fast path against the reference operations, one block at a time."""
