"""Each family turns its config into a description of the model."""
