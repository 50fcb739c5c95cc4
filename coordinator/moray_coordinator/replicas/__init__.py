"""Requests in flight, and the replicas that run them."""
