"""SGD, Adam and AdamW on the flat array."""

import math

import numpy as np

from ..kernels.arrays import Array, aligned_zeros, blocks
from ..kernels.backend import Backend
from .recipe import Recipe


class Optimizer:
    def __init__(self, recipe: Recipe, backend: Backend, flat: Array, scale: Array | None) -> None:
        """`scale` multiplies each weight's step."""
        self._recipe, self._backend, self._flat, self._scale = recipe, backend, flat, scale
        self.state = [aligned_zeros(len(flat), flat.dtype) for _ in range(recipe.state_count)]

    def apply(
        self, gradient: Array, update: int, rate: float, gain: float, part: slice, marks: Array
    ) -> None:
        """Updates a part of the weights, and clears its gradient. Updates count from 1."""
        recipe, keep = self._recipe, 1 - rate * self._recipe.weight_decay
        w, g, state = self._flat[part], gradient[part], [array[part] for array in self.state]
        scale = None if self._scale is None else self._scale[part]
        if recipe.optimizer == "sgd":
            velocity = state[0] if state else None
            self._backend.sgd(w, g, velocity, scale, marks, rate, gain, keep, recipe.momentum)
            return
        (m, v), beta1, beta2 = state, recipe.beta1, recipe.beta2
        rate *= math.sqrt(1 - beta2**update) / (1 - beta1**update)
        self._backend.adam(w, g, m, v, scale, marks, rate, gain, keep, beta1, beta2, recipe.epsilon)

    def to_first_step(self, gradient: Array, gain: float) -> float:
        """Turns a gradient into the update that the rate 1 would make of it, without a history.

        Returns the dot product of the two. SGD's is as long as momentum will make it.
        """
        recipe, product = self._recipe, 0.0
        for block in blocks(len(gradient), 1 << 16):
            g = gradient[block]
            if recipe.optimizer == "sgd":
                step = g * (gain / (1 - recipe.momentum))
            else:
                step = g / (np.abs(g) + recipe.epsilon / gain / math.sqrt(1 - recipe.beta2))
            step *= 1 if self._scale is None else self._scale[block]
            product += float(g @ step)
            g[...] = step
        return product
