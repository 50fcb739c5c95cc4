"""OpenAI's Responses API, which is a chat in another shape, with memory."""
