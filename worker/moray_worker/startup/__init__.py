"""From settings to a rank that is ready: loading, memory, warm-up and graphs."""
