"""One rank of a replica: scheduler, step runner, models and the internal gRPC service.

This package is internal: its names may change in any release. Importing it loads no torch.
"""
