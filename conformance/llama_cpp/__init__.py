"""GGUF files against llama.cpp itself: `make conformance-gguf`."""
