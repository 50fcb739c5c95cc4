"""Checks of a live Moray with outside programs. They run outside CI."""
