"""Loss functions: the `Loss` interface, the built-in losses, and a user's own function."""
