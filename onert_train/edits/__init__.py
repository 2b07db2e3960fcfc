"""Private. Pure functions from a model to a changed model, and which of its constants train."""
