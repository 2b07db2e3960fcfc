"""Finds duplicates, leaks between splits and likely wrong labels in a dataset."""
