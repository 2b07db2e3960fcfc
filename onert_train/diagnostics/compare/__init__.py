"""Compares two models on the same samples, as the gate for a release."""
