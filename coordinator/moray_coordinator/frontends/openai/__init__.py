"""OpenAI's HTTP API, with vLLM's additions."""
