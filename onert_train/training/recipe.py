"""How a run updates the weights, with nothing left open."""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ..settings import OptimizerName, ScheduleName, Settings, StepScale, flag

_ADAMW_DECAY = 0.004  # Keras's default.

CHOSEN = ("learning_rate", "schedule", "warmup", "step_scale", "head_first", "head_learning_rate")
"""What a run chooses for itself when it has no learning rate."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each field is the setting of the same name."""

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
    head_first: int = 0
    head_learning_rate: float = 0.001

    @classmethod
    def plain(cls, settings: Settings) -> "Recipe":
        """As the settings say, and as the optimizer usually runs where they are silent."""
        given = {field.name: getattr(settings, field.name) for field in fields(cls)}
        usual: dict[str, Any] = {
            "learning_rate": 0.01 if settings.optimizer == "sgd" else 0.001,
            "weight_decay": _ADAMW_DECAY if settings.optimizer == "adamw" else 0.0,
        }
        return cls(**usual | {name: value for name, value in given.items() if value is not None})

    def filling(self, settings: Settings) -> Settings:
        return replace(settings, **asdict(self))

    @property
    def state_count(self) -> int:
        """The arrays that the optimizer keeps, each as large as the weights."""
        return int(bool(self.momentum)) if self.optimizer == "sgd" else 2

    def gain(self, norm: float) -> float:
        """The factor that clips a gradient with that norm."""
        return self.clip_norm / norm if self.clip_norm and self.clip_norm < norm < math.inf else 1.0

    def rate_at(self, step: int, total: int) -> float:
        """The rate of the update with that number, counted from 0, in a run of `total` updates."""
        rate, warmup = self.learning_rate, self.warmup
        if step < warmup:
            return rate * (step + 1) / warmup
        done = min(1, (step - warmup) / (total - warmup)) if total > warmup else 0
        if self.schedule == "cosine":
            return rate * (1 + math.cos(math.pi * done)) / 2
        return rate * (1 - done) if self.schedule == "linear" else rate

    def flags(self) -> str:
        """The chosen part, as options that give the same run."""
        names = [name for name in CHOSEN if getattr(self, name) != getattr(Recipe, name, None)]
        return " ".join(f"{flag(name)} {getattr(self, name)}" for name in names)
