"""How to train. Imports nothing heavy, so that `--help` can read it."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, get_args

from .errors import SettingsError

OptimizerName = Literal["sgd", "adam", "adamw"]
LossName = Literal["cce", "bce", "mse", "mae", "huber", "focal", "dice", "kl", "cosine"]
LossFunction = Callable[[list[Any], list[Any]], tuple[Any, Sequence[Any]]]
LossChoice = LossName | LossFunction
Reduction = Literal["mean", "sum"]
ScheduleName = Literal["constant", "cosine", "linear"]
StepScale = Literal["none", "rms"]
BackendName = Literal["auto", "numpy", "native"]
TaskName = Literal["classify", "regress", "reconstruct", "segment", "detect", "language"]
Quantizing = Literal["int8", "int8-weights", "float16"]
InputRange = Literal["0..1", "-1..1", "0..255", "imagenet"]

INPUT_RANGES: Mapping[str, tuple[Sequence[float], Sequence[float]]] = {
    "0..1": ([0], [255]),
    "-1..1": ([127.5], [127.5]),
    "0..255": ([0], [1]),
    "imagenet": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
}
"""The mean and deviation that take pixels from 0..255 to each."""

OTHER_OUTPUTS = "*"
"""Among losses by output: all outputs that are not named."""

ITSELF = "self"
"""As the teacher: the model with the weights that it starts from."""


class Usual(int):
    """A default that a job may replace with one of its own."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the command-line option of the same name; docs/cli.md explains them."""

    task: TaskName | None = None
    epochs: int = Usual(5)
    batch_size: int = Usual(32)
    seed: int = 0
    shuffle: bool = True
    validation_split: float = 0.0
    flip: bool = False
    crop: bool = False
    augment: bool | None = None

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

    loss: LossChoice | Mapping[str, LossChoice] | Sequence[str] | None = field(
        default=None, hash=False
    )
    loss_weight: Mapping[str, float] | Sequence[str] | None = field(default=None, hash=False)
    ignore_label: int | None = None
    reduction: Reduction = "mean"
    label_smoothing: float = 0.0
    class_weights: Sequence[float] | Mapping[int, float] | Literal["balanced"] | None = None
    loss_at: Sequence[str] = ()
    signature: str | None = None
    state: Sequence[str] | Mapping[str, str] = ()

    num_classes: int | Literal["auto"] | None = None
    add_classes: bool = False
    train: Sequence[str] = ()
    freeze: Sequence[str] = ()
    train_last: int | None = None
    train_bias_only: bool = False
    add_bias: bool = False
    lora_rank: int | None = None

    teacher: str | os.PathLike[str] | None = None
    quantize: Quantizing | None = None

    early_stop: int | None = None
    keep_best: bool = False
    checkpoint_dir: str | None = None
    checkpoint_every: float = 300.0
    log: str | os.PathLike[str] | None = None

    threads: int | None = None
    backend: BackendName = "auto"
    memory_budget: int | None = None
    profile: bool = False
    distributed: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.state, Mapping):
            object.__setattr__(self, "state", [f"{a}={b}" for a, b in self.state.items()])
        # A bare string would be read letter by letter.
        for name in ("loss_at", "train", "freeze", "state"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        for pair in self.state:
            if not isinstance(pair, str) or not all(pair.partition("=")):
                _refuse("state", pair, "INPUT=OUTPUT, with the names of those")
        if not isinstance(self.signature, str | None):
            _refuse("signature", repr(self.signature), "a name")
        if not isinstance(self.teacher, str | os.PathLike | None):
            _refuse("teacher", type(self.teacher).__name__, f"a model's path, or '{ITSELF}'")
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in (*allowed, getattr(Settings, name)):
                _refuse(name, getattr(self, name), f"one of {', '.join(allowed)}")
        for names, holds, wanted in _RANGES:
            for name in names:
                require_number(name, getattr(self, name), holds, wanted)
        for name in (name for name in _WHOLE if isinstance(getattr(self, name), float)):
            object.__setattr__(self, name, int(getattr(self, name)))
        object.__setattr__(self, "class_weights", _class_weights(self.class_weights))
        object.__setattr__(self, "loss", _losses(self.loss))
        object.__setattr__(self, "loss_weight", _loss_weights(self.loss_weight))
        label = self.ignore_label
        if label is not None and not (isinstance(label, Integral) and abs(int(label)) < 2**63):
            _refuse("ignore_label", repr(label), "a whole number")
        count = self.num_classes
        if count not in (None, "auto") and not (isinstance(count, Integral) and int(count) >= 1):
            _refuse("num_classes", count, "1 or more, or auto")
        if self.num_classes and self.add_classes:
            raise SettingsError("--num-classes and --add-classes exclude each other")
        if self.momentum and self.optimizer != "sgd":
            raise SettingsError("--momentum goes with --optimizer sgd")
        if self.lora_rank and self.train_bias_only:
            raise SettingsError("--lora-rank and --train-bias-only exclude each other")


_CHOICES = {
    "task": get_args(TaskName),
    "optimizer": get_args(OptimizerName),
    "reduction": get_args(Reduction),
    "schedule": get_args(ScheduleName),
    "step_scale": get_args(StepScale),
    "backend": get_args(BackendName),
    "quantize": get_args(Quantizing),
}
_WHOLE = ("seed", "lora_rank", "train_last", "batch_size", "threads")
_RANGES: Sequence[tuple[Sequence[str], Callable[[float], bool], str]] = (
    (
        ("epochs", "seed", "warmup", "head_first", "train_last", "lora_rank"),
        lambda v: v >= 0,
        "0 or more",
    ),
    (("learning_rate", "weight_decay", "checkpoint_every"), lambda v: v >= 0, "0 or more"),
    (("batch_size", "early_stop", "threads"), lambda v: v >= 1, "1 or more"),
    (_WHOLE, lambda v: v == int(v), "a whole number"),
    (("epsilon", "clip_norm", "memory_budget", "head_learning_rate"), lambda v: v > 0, "above 0"),
    (
        ("validation_split", "momentum", "beta1", "beta2", "label_smoothing"),
        lambda v: 0 <= v < 1,
        "at least 0 and below 1",
    ),
)


def require_number(name: str, value: Any, holds: Callable[[float], bool], wanted: str) -> None:
    """None passes."""
    try:
        if value is not None and not (math.isfinite(value) and holds(value)):
            _refuse(name, value, wanted)
    except TypeError:
        _refuse(name, repr(value), "a number")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def off_default(settings: Settings, names: Sequence[str]) -> list[str]:
    """Those of these settings that differ from their defaults."""
    return [name for name in names if getattr(settings, name) != getattr(Settings, name)]


def as_plain(settings: Settings) -> dict[str, Any]:
    """The fields as JSON can hold them."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return list(map(plain, value))
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if callable(value):
            return function_name(value)
        return value.item() if hasattr(value, "item") else value  # NumPy's scalars.

    return {name: plain(value) for name, value in vars(settings).items()}


def function_name(function: Callable[..., object]) -> str:
    function = getattr(function, "func", function)  # Behind `functools.partial`.
    return f"{getattr(function, '__name__', type(function).__name__)}()"


def by_output(given: Any, name: str = "loss") -> dict[str, Any]:
    """From a dictionary, or from the command line's `[OUTPUT=]VALUE`."""
    if given is None or isinstance(given, Mapping):
        for output in (key for key in given or () if not isinstance(key, str)):
            _refuse(name, repr(output), "keyed by the names of outputs")
        return dict(given or {})
    found: dict[str, Any] = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        output, _, value = item.rpartition("=") if isinstance(item, str) else ("", "", item)
        if (earlier := found.setdefault(output or OTHER_OUTPUTS, value)) != value:
            raise SettingsError(
                f"{flag(name)} is given as both {earlier} and {value}; with several outputs, "
                f"write OUTPUT={value}"
            )
    return found


def _class_weights(given: Any) -> tuple[float, ...] | str | None:
    if given is None or (isinstance(given, str) and given == "balanced"):
        return given
    with suppress(TypeError, KeyError):
        weights = [given[i] for i in range(len(given))] if isinstance(given, Mapping) else [*given]
        if all(0 <= weight < math.inf for weight in weights):
            return tuple(map(float, weights))
    wanted = "'balanced', or a number of 0 or more for each class from 0"
    raise SettingsError(f"--class-weights must be {wanted}, not {given}")


def _losses(given: Any) -> LossChoice | dict[str, LossChoice] | None:
    losses = by_output(given)
    for loss in losses.values():
        if not callable(loss) and loss not in get_args(LossName):
            _refuse("loss", loss, f"one of {', '.join(get_args(LossName))}")
    return losses if losses.keys() - {OTHER_OUTPUTS} else losses.get(OTHER_OUTPUTS)


def _loss_weights(given: Any) -> dict[str, float] | None:
    weights = by_output(given, "loss_weight")
    for output, weight in weights.items():
        with suppress(ValueError):
            weights[output] = float(weight) if isinstance(weight, str | Real) else weight
        is_number = isinstance(weights[output], float) and 0 <= weights[output] < math.inf
        if output == OTHER_OUTPUTS or not is_number:
            _refuse("loss_weight", weight, "OUTPUT=F, with a number of 0 or more")
    return weights or None


def _refuse(name: str, value: object, wanted: str) -> None:
    raise SettingsError(f"{flag(name)} must be {wanted}, not {value}")
