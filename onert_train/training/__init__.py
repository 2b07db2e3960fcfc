"""Trains a model: from a prepared task and dataset to new weights and a history.

`fit` is the whole run. `Trainer` takes single steps, and callbacks add everything that happens
between steps.
"""
