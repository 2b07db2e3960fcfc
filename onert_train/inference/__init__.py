"""Runs a model without training it: evaluation and prediction."""
