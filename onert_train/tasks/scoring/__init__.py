"""Appends losses and metrics to a compiled program, and sums their results over samples."""
