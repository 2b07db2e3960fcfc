"""SGD, Adam and AdamW on the flat array, and the schedule of their rate."""

import math

from ..kernels.arrays import Array, aligned_zeros
from ..kernels.backend import Backend
from ..settings import Settings

_ADAMW_DECAY = 0.004  # Keras's default.


def state_count(settings: Settings) -> int:
    return int(bool(settings.momentum)) if settings.optimizer == "sgd" else 2


def default_rate(settings: Settings) -> float:
    return 0.01 if settings.optimizer == "sgd" else 0.001


def rate_at(settings: Settings, step: int, total: int) -> float:
    """The rate of the update with that number, counted from 0, in a run of `total` updates."""
    rate = default_rate(settings) if settings.learning_rate is None else settings.learning_rate
    warmup = settings.warmup or 0
    if step < warmup:
        return rate * (step + 1) / warmup
    done = min(1, (step - warmup) / (total - warmup)) if total > warmup else 0
    if settings.schedule == "cosine":
        return rate * (1 + math.cos(math.pi * done)) / 2
    return rate * (1 - done) if settings.schedule == "linear" else rate


class Optimizer:
    def __init__(self, settings: Settings, flat: Array) -> None:
        self.settings, self.flat = settings, flat
        self.state = [aligned_zeros(len(flat), flat.dtype) for _ in range(state_count(settings))]
        self.scale: Array | None = None
        self.updates = 0
        default_decay = _ADAMW_DECAY if settings.optimizer == "adamw" else 0
        self.decay = default_decay if settings.weight_decay is None else settings.weight_decay

    def reset(self) -> None:
        self.updates = 0
        for array in self.state:
            array.fill(0)

    def apply(
        self, backend: Backend, gradient: Array, rate: float, gain: float, part: slice
    ) -> None:
        """Updates a part of the weights. The caller has counted the update already."""
        settings, keep = self.settings, 1 - rate * self.decay
        w, g, state = self.flat[part], gradient[part], [array[part] for array in self.state]
        scale = None if self.scale is None else self.scale[part]
        if settings.optimizer == "sgd":
            backend.sgd(
                w, g, state[0] if state else None, scale, rate, gain, keep, settings.momentum
            )
            return
        beta1, beta2 = settings.beta1, settings.beta2
        rate *= math.sqrt(1 - beta2**self.updates) / (1 - beta1**self.updates)
        backend.adam(
            w, g, state[0], state[1], scale, rate, gain, keep, beta1, beta2, settings.epsilon
        )
