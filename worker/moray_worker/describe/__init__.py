"""A checkpoint without its weights: its files, config, family and quantisation. Loads no torch."""
