"""Private. Runs schedules on data.

A `Task` ties data to a `Network`'s inputs and outputs. A `Runner` turns it into plans for the
`Engine`'s threads, a `Trainer` adds weights and an optimizer, and `fit` drives the epochs.
"""
