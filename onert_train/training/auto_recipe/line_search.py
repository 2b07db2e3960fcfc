"""The loss along the optimizer's first update, as a function of the learning rate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ...data.sampler import Sampler
from ...kernels.arrays import blocks
from ..trainer import Trainer

_BLOCK_SIZE = 1 << 16  # Keeps the temporary arrays small.


class LossLine(NamedTuple):
    """The loss of a fixed batch after one update at some learning rate."""

    start: float  # At the learning rate 0.
    slope: float  # How fast the loss falls there.
    loss_at: Callable[[float], float]


@contextmanager
def trace_first_update(trainer: Trainer, batch: Sampler) -> Iterator[LossLine]:
    """Yield the line for this batch. Afterwards the weights are as they were.

    The weights are not quantized here, because rounding would erase the short steps.
    """
    weights, config = trainer.weights, trainer.config
    start = trainer.snapshot()
    with trainer.executable.limit_threads():
        weights.refresh(quantize=False)
        gradient, sums = trainer.compute_gradient(batch, batch.rows)
        update = np.zeros_like(weights.flat) if gradient is None else gradient

        def compute_loss_at(learning_rate: float) -> float:
            start.restore(weights.flat)
            for block in blocks(len(update), _BLOCK_SIZE):
                weights.flat[block] -= learning_rate * update[block]
            weights.refresh(quantize=False)
            return trainer.compute_loss(batch)

        try:
            if config.reduction == "sum":  # The gradient then grows with the size of the batch.
                update *= config.batch_size / len(batch)
            clip_factor = trainer.recipe.get_clip_factor(trainer.compute_norm(update))
            trainer.centering.center_gradient(update)
            slope = trainer.optimizer.convert_to_first_update(update, clip_factor)
            trainer.centering.shift_biases(update, -1)
            if config.reduction == "sum":
                slope /= config.batch_size
            yield LossLine(trainer.scoring.get_total_loss(sums), slope, compute_loss_at)
        finally:
            update.fill(0)  # The next backward pass adds to this array.
            trainer.restore(start)
