"""The host's side of speculative decoding: how wide a step is, and what each row may keep."""
