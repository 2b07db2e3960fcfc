"""SGD with momentum, Adam and AdamW, applied to the flat array of weights.

Adam: Kingma and Ba 2015, "Adam: A Method for Stochastic Optimization".
AdamW: Loshchilov and Hutter 2019, "Decoupled Weight Decay Regularization".
L2-SP: Li et al. 2018, "Explicit Inductive Bias for Transfer Learning with Convolutional Networks".
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..kernels.arrays import Array, aligned_zeros, blocks
from ..kernels.backend import Backend
from .recipe import Recipe
from .snapshot import Snapshot

_MIN_SQUARED_SCALE = 1e-20  # A filter of zeros has the step scale 0.
_BLOCK_SIZE = 1 << 16  # Keeps the temporary arrays small.


class Optimizer:
    """Updates the flat weights in place. Call `restart` before the first update."""

    def __init__(self, backend: Backend, weights: Array) -> None:
        self._backend = backend
        self._weights = weights
        self._step_scale: Array | None = None  # A factor on each weight's step.
        self.state: list[Array] = []  # SGD's velocity, or Adam's two moments.

    def restart(
        self, recipe: Recipe, compute_step_scale: Callable[[], Array], new_weights: Sequence[slice]
    ) -> None:
        """Switch to this recipe, with a state of zeros.

        Any L2-SP penalty holds all but the `new_weights` near their present values.
        """
        self._recipe = recipe
        # The old arrays go first, so that old and new are never in memory together.
        self._step_scale = None
        self.state = []
        self._new_weights = new_weights
        # A snapshot is kept on the disk, so that the penalty needs no place in the memory plan.
        self._start = Snapshot(self._weights, {}) if recipe.l2_sp else None
        if recipe.scales_steps:
            self._step_scale = compute_step_scale()
        for _ in range(recipe.state_array_count):
            self.state.append(aligned_zeros(len(self._weights), self._weights.dtype))

    def add_penalty(self, gradient: Array) -> None:
        """Add the gradient of any L2-SP penalty. Distances are measured in the step scale."""
        if self._start is None:
            return
        unpenalized = [gradient[part].copy() for part in self._new_weights]
        block = slice(0, 0)
        for chunk in self._start.read_chunks():
            start = np.frombuffer(chunk, self._weights.dtype)
            block = slice(block.stop, block.stop + len(start))
            pull = (self._weights[block] - start) * self._recipe.l2_sp
            if self._step_scale is not None:
                pull /= np.maximum(np.square(self._step_scale[block]), _MIN_SQUARED_SCALE)
            gradient[block] += pull
        for part, values in zip(self._new_weights, unpenalized, strict=True):
            gradient[part] = values

    def compute_scaled_square(self, gradient: Array) -> float:
        """Return the sum of squares of a gradient times the step scale."""
        total = 0.0
        for block in blocks(len(gradient), _BLOCK_SIZE):
            values = gradient[block].astype(np.float64)
            if self._step_scale is not None:
                values *= self._step_scale[block]
            total += float(values @ values)
        return total

    def apply(
        self,
        gradient: Array,
        step: int,
        learning_rate: float,
        clip_factor: float,
        part: slice,
        active: Array,
    ) -> None:
        """Update one slice of the weights, and zero its gradient.

        `step` counts from 1, for Adam's bias correction. `active` marks the blocks of the slice
        that have ever had a gradient; the kernels may skip the others.
        """
        recipe = self._recipe
        state = [array[part] for array in self.state]
        step_scale = None if self._step_scale is None else self._step_scale[part]
        decay_factor = 1 - learning_rate * recipe.weight_decay
        if recipe.optimizer == "sgd":
            velocity = state[0] if state else None
            self._backend.sgd(
                self._weights[part],
                gradient[part],
                velocity,
                step_scale,
                active,
                learning_rate,
                clip_factor,
                decay_factor,
                recipe.momentum,
            )
            return
        first_moment, second_moment = state
        bias_correction = math.sqrt(1 - recipe.beta2**step) / (1 - recipe.beta1**step)
        self._backend.adam(
            self._weights[part],
            gradient[part],
            first_moment,
            second_moment,
            step_scale,
            active,
            learning_rate * bias_correction,
            clip_factor,
            decay_factor,
            recipe.beta1,
            recipe.beta2,
            recipe.epsilon,
        )

    def convert_to_first_update(self, gradient: Array, clip_factor: float) -> float:
        """Overwrite a gradient with the update that a fresh optimizer makes at learning rate 1.

        Return the dot product of the gradient and that update. For SGD, the update has the length
        that momentum builds up over many steps.
        """
        recipe = self._recipe
        dot_product = 0.0
        for block in blocks(len(gradient), _BLOCK_SIZE):
            values = gradient[block]
            if recipe.optimizer == "sgd":
                update = values * (clip_factor / (1 - recipe.momentum))
            else:
                epsilon = recipe.epsilon / clip_factor / math.sqrt(1 - recipe.beta2)
                update = values / (np.abs(values) + epsilon)
            if self._step_scale is not None:
                update *= self._step_scale[block]
            dot_product += float(values @ update)
            values[...] = update
        return dot_product
