"""Checkpoints: their file format, their header, and the callback that saves and resumes a run."""
