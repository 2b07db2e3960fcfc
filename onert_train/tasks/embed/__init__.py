"""Embeddings: vectors that are close for samples of one identity, and far apart for others."""
