"""Moray's gRPC contracts: `inference` is public, `replica` is between coordinator and worker."""
