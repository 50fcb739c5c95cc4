"""Other projects' kernels, called as their users call them. Each is imported only when it is timed."""
