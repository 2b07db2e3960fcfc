"""Regression: outputs are trained to match numbers. It is the task for all remaining outputs."""
