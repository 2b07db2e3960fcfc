"""`Recipe`: the optimizer's hyperparameters and the learning rate schedule.

Cosine decay: Loshchilov and Hutter 2017, "SGDR: Stochastic Gradient Descent with Warm Restarts".
"""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ..settings import OptimizerName, ScheduleName, Settings, StepScale

# These are Keras's defaults.
_SGD_LEARNING_RATE = 0.01
_ADAM_LEARNING_RATE = 0.001
_ADAMW_WEIGHT_DECAY = 0.004

AUTOMATIC_FIELDS = (
    "learning_rate",
    "schedule",
    "warmup",
    "step_scale",
    "layer_decay",
    "l2_sp",
    "head_first",
    "head_learning_rate",
)
"""The fields that a run chooses for itself if the user gives no learning rate."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How the weights are updated. Each field is the resolved setting of the same name."""

    optimizer: OptimizerName
    learning_rate: float
    momentum: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    clip_norm: float | None = None
    schedule: ScheduleName = "constant"
    warmup: int = 0
    step_scale: StepScale = "none"
    layer_decay: float = 1.0
    l2_sp: float = 0.0
    head_first: int = 0
    head_learning_rate: float = 0.001

    @classmethod
    def from_settings(cls, settings: Settings) -> "Recipe":
        """Return the settings' recipe, with the optimizer's defaults for those that are None."""
        is_sgd = settings.optimizer == "sgd"
        values: dict[str, Any] = {
            "learning_rate": _SGD_LEARNING_RATE if is_sgd else _ADAM_LEARNING_RATE,
            "weight_decay": _ADAMW_WEIGHT_DECAY if settings.optimizer == "adamw" else 0.0,
        }
        for field in fields(cls):
            if (value := getattr(settings, field.name)) is not None:
                values[field.name] = value
        return cls(**values)

    def fill_settings(self, settings: Settings) -> Settings:
        """Return the settings with this recipe's values in them."""
        return replace(settings, **asdict(self))

    @property
    def scales_steps(self) -> bool:
        """Whether each weight has a factor on its step, which takes an array of their size."""
        return self.step_scale != "none" or self.layer_decay != 1

    @property
    def state_array_count(self) -> int:
        """The number of arrays in the optimizer's state. Each is as large as the weights."""
        if self.optimizer != "sgd":
            return 2
        return 1 if self.momentum else 0

    def get_clip_factor(self, norm: float) -> float:
        """Return the factor that scales a gradient of this norm down to `clip_norm`, or 1."""
        if self.clip_norm and self.clip_norm < norm < math.inf:
            return self.clip_norm / norm
        return 1.0

    def get_learning_rate(self, step: int, total_steps: int) -> float:
        """Return the learning rate of a step, counted from 0: linear warmup, then the schedule."""
        if step < self.warmup:
            return self.learning_rate * (step + 1) / self.warmup
        decay_steps = total_steps - self.warmup
        progress = min(1, (step - self.warmup) / decay_steps) if decay_steps > 0 else 0
        if self.schedule == "cosine":
            return self.learning_rate * (1 + math.cos(math.pi * progress)) / 2
        if self.schedule == "linear":
            return self.learning_rate * (1 - progress)
        return self.learning_rate

    def get_automatic_values(self) -> dict[str, Any]:
        """Return the fields that a run may choose for itself, without those at their defaults."""
        values = asdict(self)
        defaults = {field.name: field.default for field in fields(self)}
        return {name: values[name] for name in AUTOMATIC_FIELDS if values[name] != defaults[name]}
