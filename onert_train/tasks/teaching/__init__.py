"""Learning from another model's outputs, with or without labels."""
