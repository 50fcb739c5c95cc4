"""Keeps what finished work can give to later requests."""
