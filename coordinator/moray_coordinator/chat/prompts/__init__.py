"""Turns a conversation into the prompt that the model was trained on."""
