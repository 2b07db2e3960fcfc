"""Private. Everything that is drawn."""
