"""Classification: one class per sample or position, or a binary label per element (multi-label)."""
