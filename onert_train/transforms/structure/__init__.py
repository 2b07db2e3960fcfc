"""Transforms that change a model's shapes: a new input size, and channel pruning."""
