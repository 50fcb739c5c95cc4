"""What the coordinator and the ranks both speak of. Loads no torch."""
