"""llama.cpp's file format. Only `blocks` and `source`, which read weights, load torch."""
