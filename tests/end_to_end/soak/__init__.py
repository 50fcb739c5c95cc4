"""Load on two replicas of two CPU ranks, while ranks are killed and frozen. `make soak` runs it."""
