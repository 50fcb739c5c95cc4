"""`moray bench serving`: loads any OpenAI-style server as its users do."""
