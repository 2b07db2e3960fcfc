"""The losses that upstream has. Imports nothing heavy, so that `--help` can read it."""

CODES = {"1": "mse", "2": "cce"}
TITLES = dict(zip(CODES.values(), ("mean squared error", "categorical crossentropy"), strict=True))
