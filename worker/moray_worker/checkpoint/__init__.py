"""Finding checkpoints and reading their files. Importing this package loads no torch."""
