"""From a client's request to its reply, whichever protocol carried them."""
