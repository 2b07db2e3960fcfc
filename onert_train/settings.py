"""How to train. Imports nothing heavy, so that `--help` can read it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from .errors import SettingsError

OptimizerName = Literal["sgd", "adam", "adamw"]
LossName = Literal["cce", "bce", "mse", "mae", "huber"]
Reduction = Literal["mean", "sum"]
ScheduleName = Literal["constant", "cosine", "linear"]
StepScale = Literal["none", "rms"]
BackendName = Literal["auto", "numpy", "native"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the command-line option of the same name; docs/cli.md explains them."""

    epochs: int = 5
    batch_size: int = 32
    seed: int = 0
    shuffle: bool = True
    validation_split: float = 0.0
    flip: bool = False
    crop: bool = False

    optimizer: OptimizerName = "adam"
    learning_rate: float | None = None
    momentum: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-7
    weight_decay: float | None = None
    clip_norm: float | None = None
    schedule: ScheduleName | None = None
    warmup: int | None = None
    step_scale: StepScale | None = None
    head_first: int | None = None
    head_learning_rate: float | None = None

    loss: LossName | None = None
    reduction: Reduction = "mean"
    label_smoothing: float = 0.0
    class_weights: Sequence[float] | Literal["balanced"] | None = None
    loss_at: Sequence[str] = ()

    train: Sequence[str] = ()
    freeze: Sequence[str] = ()
    train_last: int | None = None
    train_bias_only: bool = False
    add_bias: bool = False
    lora_rank: int | None = None

    early_stop: int | None = None
    keep_best: bool = False
    checkpoint_dir: str | None = None
    checkpoint_every: float = 300.0

    threads: int | None = None
    backend: BackendName = "auto"
    memory_budget: int | None = None
    profile: bool = False
    distributed: bool = False

    def __post_init__(self) -> None:
        for name in ("loss_at", "train", "freeze"):  # A bare string would be read letter by letter.
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in (*allowed, getattr(Settings, name)):
                _refuse(name, getattr(self, name), f"one of {', '.join(allowed)}")
        for names, holds, wanted in _RANGES:
            for name in names:
                value = getattr(self, name)
                if value is not None and not (math.isfinite(value) and holds(value)):
                    _refuse(name, value, wanted)
        weights = self.class_weights
        if weights is not None and not (isinstance(weights, str) and weights == "balanced"):
            if isinstance(weights, str) or not all(0 <= w < math.inf for w in weights):
                _refuse("class_weights", weights, "'balanced' or numbers of 0 or more")
            object.__setattr__(self, "class_weights", tuple(map(float, weights)))
        if self.momentum and self.optimizer != "sgd":
            raise SettingsError("--momentum goes with --optimizer sgd")
        if self.lora_rank and self.train_bias_only:
            raise SettingsError("--lora-rank and --train-bias-only exclude each other")


_CHOICES = {
    "optimizer": get_args(OptimizerName),
    "loss": get_args(LossName),
    "reduction": get_args(Reduction),
    "schedule": get_args(ScheduleName),
    "step_scale": get_args(StepScale),
    "backend": get_args(BackendName),
}
_RANGES: Sequence[tuple[Sequence[str], Callable[[float], bool], str]] = (
    (("epochs", "seed", "warmup", "head_first", "train_last"), lambda v: v >= 0, "0 or more"),
    (("learning_rate", "weight_decay", "checkpoint_every"), lambda v: v >= 0, "0 or more"),
    (("batch_size", "lora_rank", "early_stop", "threads"), lambda v: v >= 1, "1 or more"),
    (("epsilon", "clip_norm", "memory_budget", "head_learning_rate"), lambda v: v > 0, "above 0"),
    (
        ("validation_split", "momentum", "beta1", "beta2", "label_smoothing"),
        lambda v: 0 <= v < 1,
        "at least 0 and below 1",
    ),
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


RECIPE_FIELDS = (
    "learning_rate",
    "schedule",
    "warmup",
    "step_scale",
    "head_first",
    "head_learning_rate",
)
"""What a run chooses for itself when it has no learning rate."""


def recipe_flags(recipe: Settings) -> str:
    values = {name: getattr(recipe, name) for name in RECIPE_FIELDS}
    return " ".join(f"{flag(name)} {value}" for name, value in values.items() if value is not None)


def _refuse(name: str, value: object, wanted: str) -> None:
    raise SettingsError(f"{flag(name)} must be {wanted}, not {value}")
