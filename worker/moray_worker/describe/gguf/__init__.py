"""The headers of llama.cpp's files, restated as a config and a tokenizer."""
