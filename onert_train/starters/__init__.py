"""Starter models, for users who have no model file yet."""
