"""Model families, described as data, and the model built from a description."""
