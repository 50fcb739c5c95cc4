"""The device's side of speculative decoding: filling a wide row with drafts, and keeping the right ones."""
