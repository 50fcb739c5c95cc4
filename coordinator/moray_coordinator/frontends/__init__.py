"""The protocols that clients speak. Each only translates to and from the Coordinator."""
