"""Internal: the workloads and measurements of `moray bench`."""
