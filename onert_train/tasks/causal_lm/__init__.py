"""Causal language modelling: predicting the next token, and generating text."""
