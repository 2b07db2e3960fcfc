"""The losses that upstream supports. This module has no imports, so `--help` can use it cheaply.

"Upstream" is `onert_train`, the training tool of Samsung ONE.
"""

# The loss for each value of upstream's `--loss`.
LOSS_CODES = {"1": "mse", "2": "cce"}

# The name that upstream prints for each loss.
LOSS_TITLES = {"mse": "mean squared error", "cce": "categorical crossentropy"}
