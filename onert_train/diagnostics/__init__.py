"""Inspects a model for `dump` and `check`: its summary, gradients and quantization errors."""
