"""GPTQ-style rounding of a weight matrix, which minimizes the error in the layer's outputs.

The matrix is rounded one column (input feature) at a time. Each column is first adjusted to cancel
the rounding errors of the earlier columns, as far as the correlations between the layer's inputs
allow. GPTQ uses the inputs' full second-moment matrix. Here that matrix is approximated by a
"sketch", a diagonal plus a low-rank term, so memory grows only linearly with the layer's width.

Frantar et al., 2022, "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained
Transformers".
"""

from typing import NamedTuple

import numpy as np

from ...kernels.arrays import Array, blocks

_BLOCK_SIZE = 32  # The errors of this many columns are passed on in one matrix product.


class QuantizationGrid(NamedTuple):
    """The values that quantized weights can take. Each array has the shape of the weights."""

    step: Array
    low: Array
    high: Array


def round_with_error_compensation(
    weights: Array, target: Array, grid: QuantizationGrid, sketch: Array
) -> None:
    """Round `weights` to `grid` in place, keeping `inputs @ weights.T` near `inputs @ target.T`.

    With `d = sketch[0]` and `U = sketch[1:]`, the second moments of the inputs are about
    proportional to `diag(d * d) + U.T @ U`. Columns with the largest inputs are rounded first.
    """
    sketch = sketch.astype(np.float64)
    order = np.argsort(-np.square(sketch).sum(0), kind="stable")
    variances = np.square(sketch[0, order])
    directions = sketch[1:, order].T
    gains = _compensation_gains(variances, directions)
    # The error of all earlier blocks, projected on each low-rank direction, for each weight row.
    accumulated_error = np.zeros((directions.shape[1], len(target)))
    for block in blocks(len(order), _BLOCK_SIZE):
        indices = order[block]
        target_columns = target.T[indices]
        step, low, high = (array.T[indices] for array in grid)
        columns = weights.T[indices] - gains[block] @ accumulated_error
        gains_within_block = gains[block] @ directions[block].T
        errors = np.zeros_like(columns)
        for i, column in enumerate(columns):
            column -= gains_within_block[i, :i] @ errors[:i]
            column[...] = np.rint(np.minimum(np.maximum(column, low[i]), high[i]) / step[i])
            column *= step[i]
            errors[i] = column - target_columns[i]
        accumulated_error += directions[block].T @ errors
        weights[:, indices] = columns.T


def _compensation_gains(variances: Array, directions: Array) -> Array:
    """Return each column's least-squares correction per unit of earlier error on each direction.

    A column's gain allows for what the later columns will correct. So the gains are computed from
    the last column to the first, with a rank-one (Sherman-Morrison) update of an inverse.
    """
    inverse = np.eye(directions.shape[1])
    gains = np.empty_like(directions)
    for column in reversed(range(len(directions))):
        projected = inverse @ directions[column]
        gain = projected / (variances[column] + directions[column] @ projected)
        gains[column] = gain
        inverse -= np.outer(gain, projected)
    return gains
