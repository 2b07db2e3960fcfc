"""`Settings`: the options of a run. It imports nothing heavy, so that `--help` can read it."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, NoReturn, get_args

from .errors import SettingsError

OptimizerName = Literal["sgd", "adam", "adamw"]
LossName = Literal["cce", "bce", "mse", "mae", "huber", "focal", "dice", "kl", "cosine"]
# A custom loss maps (outputs, targets) to (each sample's loss, the gradient for each output).
LossFunction = Callable[[list[Any], list[Any]], tuple[Any, Sequence[Any]]]
LossChoice = LossName | LossFunction
ClassWeights = Sequence[float] | Mapping[int, float] | Literal["balanced", "none"] | None
Reduction = Literal["mean", "sum"]
ScheduleName = Literal["constant", "cosine", "linear"]
StepScale = Literal["none", "rms", "centered"]
BackendName = Literal["auto", "numpy", "native"]
Precision = Literal["float32", "mixed"]
QuantizeMode = Literal["int8", "int8-weights", "float16"]
InputRange = Literal["0..1", "-1..1", "0..255", "imagenet"]

ResizeMode = Literal["stretch", "letterbox", "crop"]
TargetName = Literal["litert", "onert", "tflite-micro", "ethos-u"]
IOType = Literal["float32", "int8", "uint8"]
FrontendName = Literal["mfcc", "micro", "micro-10ms", "micro-20ms"]
Interpolation = Literal["bilinear", "antialias"]

INPUT_RANGES: Mapping[str, tuple[Sequence[float], Sequence[float]]] = {
    "0..1": ([0], [255]),
    "-1..1": ([127.5], [127.5]),
    "0..255": ([0], [1]),
    "imagenet": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
}
"""The mean and standard deviation that scale pixels from 0..255 to each named range."""

OTHER_OUTPUTS = "*"
"""In a setting that is keyed by output name, the key for all outputs that are not named."""

SELF_TEACHER = "self"
"""The value of `teacher` for self-distillation from the model's starting weights."""

MAX_KEYPOINTS = 1000
MAX_INPUT_SIDE = 4096
DEFAULT_EPOCHS = 5
DEFAULT_BATCH_SIZE = 32
DEFAULT_MAX_DROP = 2.0  # In points, for `compare`.


@dataclass(frozen=True)
class BatchLoss:
    """A loss function that compares the samples of a batch, such as a contrastive loss.

    `func(outputs, targets)` gets the whole batch. It returns one number, and a list with that
    number's gradient for each output.
    """

    func: LossFunction

    def __call__(self, outputs: list[Any], targets: list[Any]) -> tuple[Any, Sequence[Any]]:
        return self.func(outputs, targets)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The immutable options of a run, such as `Settings(epochs=3, learning_rate=1e-3)`.

    A field that is left at None is chosen by the run, or its feature is off. Most fields match
    the command-line option of the same name; docs/reference/python-api.md lists the exceptions.
    An invalid value raises a `SettingsError`.
    """

    # The training loop and the data.
    task: str | None = None  # None infers it from the model and the data.
    epochs: int | None = None
    batch_size: int | None = None
    seed: int = 0
    shuffle: bool = True
    validation_split: float = 0.0  # The fraction of the data to hold out.
    flip: bool = False  # Random horizontal flips of images.
    crop: bool = False  # Random crops of images.
    augment: bool | None = None  # All image or audio augmentation. None is the task's default.
    views: int | None = None  # The epochs after which augmentation repeats. 0 is never.
    low_res_epochs: int | None = None  # The first epochs, which train on smaller images.

    # The optimizer.
    optimizer: OptimizerName = "adam"
    learning_rate: float | None = None  # None also lets the run choose the schedule and warmup.
    momentum: float = 0.0  # For SGD.
    beta1: float = 0.9  # Adam's three constants.
    beta2: float = 0.999
    epsilon: float = 1e-7
    weight_decay: float | None = None  # Decoupled, as in AdamW.
    clip_norm: float | None = None  # The maximum global gradient norm.
    schedule: ScheduleName | None = None  # How the learning rate decays.
    warmup: int | None = None  # In steps.
    step_scale: StepScale | None = None  # Makes each update relative to its layer.
    layer_decay: float | None = None  # Each layer's learning rate over that of the next.
    l2_sp: float | None = None  # The weight of a penalty on the distance from the start.
    head_first: int | None = None  # Epochs in which only the head trains, before the others.
    head_learning_rate: float | None = None  # For those epochs.

    # The loss. `loss` and `loss_weight` may be dictionaries by output name.
    loss: LossChoice | Mapping[str, LossChoice] | Sequence[str] | None = field(
        default=None, hash=False
    )
    loss_weight: Mapping[str, float] | Sequence[str] | None = field(default=None, hash=False)
    ignore_label: int | None = None  # A label to exclude from losses and metrics.
    reduction: Reduction = "mean"  # Over the samples of a batch.
    label_smoothing: float | None = None
    class_weights: ClassWeights = None  # None lets the automatic recipe balance the classes.
    loss_at: Sequence[str] = ()  # Tensors to use in place of the model's outputs.

    # How the model is called.
    signature: str | None = None  # The entry point, if the model has several.
    state: Sequence[str] | Mapping[str, str] = ()  # Recurrent states, as {input: output}.

    # What to train.
    num_classes: int | Literal["auto"] | None = None  # Replaces the head.
    num_keypoints: int | Literal["auto"] | None = None  # Replaces a keypoint model's heads.
    add_classes: bool = False  # Appends the data's new classes to the model's.
    train: Sequence[str] = ()  # Operators to train, such as "7", "3-12" or "block_1*".
    freeze: Sequence[str] = ()  # Operators not to train.
    train_last: int | None = None  # Trains only this many of the last layers with weights.
    train_bias_only: bool = False
    add_bias: bool = False  # Adds a bias to layers that have none.
    lora_rank: int | None = None  # 0 turns LoRA off. None is 8 for a language model, else 0.

    # Distillation and quantization-aware training.
    teacher: str | os.PathLike[str] | None = None  # A model's path, or "self".
    quantize: QuantizeMode | None = None
    io_type: IOType | None = None  # Of a quantized model's inputs and outputs.
    per_tensor: bool = False  # Quantizes each layer's weights with one scale, not one per channel.

    # Fitting a device.
    input_size: int | Sequence[int] | None = None  # A side, or the height and width.
    prune: float | None = None  # The share of the multiply-accumulates to remove.
    max_size: int | None = None  # Of the written model, in bytes.
    max_arena: int | None = None  # Of its tensor arena in tflite-micro, in bytes.

    # Stopping, checkpoints and logging.
    early_stop: int | None = None  # The patience, in epochs.
    keep_best: bool = False  # Ends with the weights that had the lowest loss.
    time_budget: float | None = None  # In seconds. The run chooses its epochs to fit.
    allow_worse: bool = False  # Accepts a result that is worse than the starting model.
    checkpoint_dir: str | None = None
    checkpoint_every: float = 300.0  # In seconds.
    log: str | os.PathLike[str] | None = None  # A JSON Lines file.

    # Speed and memory.
    precision: Precision | None = None  # Of the matrix products in training steps.
    threads: int | None = None  # None uses all available cores.
    backend: BackendName = "auto"
    memory_budget: int | None = None  # In bytes.
    profile: bool = False  # Times each operator.
    distributed: bool = False  # Splits each batch among MPI ranks.

    def __post_init__(self) -> None:
        self._normalize_name_lists()
        self._check_names()
        self._normalize_numbers()
        self._set("class_weights", _normalize_class_weights(self.class_weights))
        self._set("loss", _normalize_losses(self.loss))
        self._set("loss_weight", _normalize_loss_weights(self.loss_weight))
        self._set("input_size", _normalize_input_size(self.input_size))
        self._check_classes()
        self._check_combinations()

    def _set(self, name: str, value: object) -> None:
        """Assign a field during construction, although the dataclass is frozen."""
        object.__setattr__(self, name, value)

    def _normalize_name_lists(self) -> None:
        """Store each field that lists names as a tuple of strings."""
        if isinstance(self.state, Mapping):
            self._set("state", [f"{input_}={output}" for input_, output in self.state.items()])
        for name in ("loss_at", "train", "freeze", "state"):
            value = getattr(self, name)
            # `tuple` would split a bare string into letters.
            self._set(name, (value,) if isinstance(value, str) else tuple(value))

    def _check_names(self) -> None:
        """Check the fields whose values are names, paths or fixed choices."""
        for pair in self.state:
            if not isinstance(pair, str) or not all(pair.partition("=")):
                _reject("state", pair, "INPUT=OUTPUT, with an input's and an output's name")
        for name in ("task", "signature"):
            if not isinstance(getattr(self, name), str | None):
                _reject(name, repr(getattr(self, name)), "a name")
        if not isinstance(self.teacher, str | os.PathLike | None):
            _reject("teacher", type(self.teacher).__name__, f"a model's path, or '{SELF_TEACHER}'")
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value not in (*choices, _get_default(name)):
                _reject(name, value, f"one of {', '.join(choices)}")

    def _normalize_numbers(self) -> None:
        """Check the ranges of numeric fields, and store a count such as 8.0 as an integer."""
        for rule in _NUMBER_RULES:
            for name in rule.names:
                require_number(name, getattr(self, name), rule.is_valid, rule.expected)
        for name in _INTEGER_FIELDS:
            value = getattr(self, name)
            if isinstance(value, float):
                self._set(name, int(value))

    def _check_classes(self) -> None:
        label = self.ignore_label
        if label is not None and not (isinstance(label, Integral) and abs(int(label)) < 2**63):
            _reject("ignore_label", repr(label), "a whole number")
        count = self.num_classes
        if count not in (None, "auto") and not (isinstance(count, Integral) and int(count) >= 1):
            _reject("num_classes", count, "1 or more, or auto")
        count = self.num_keypoints
        is_count = isinstance(count, Integral) and 1 <= int(count) <= MAX_KEYPOINTS
        if count not in (None, "auto") and not is_count:
            _reject("num_keypoints", count, f"from 1 to {MAX_KEYPOINTS:,}, or auto")

    def _check_combinations(self) -> None:
        if self.num_classes and self.add_classes:
            raise SettingsError("--num-classes and --add-classes exclude each other")
        if self.momentum and self.optimizer != "sgd":
            raise SettingsError("--momentum goes with --optimizer sgd")
        if self.per_tensor and self.quantize not in ("int8", "int8-weights"):
            raise SettingsError("--per-tensor goes with --quantize int8 or int8-weights")
        if self.io_type in ("int8", "uint8") and self.quantize not in (None, "int8"):
            raise SettingsError(f"--io-type {self.io_type} goes with --quantize int8")
        if self.lora_rank and self.train_bias_only:
            raise SettingsError("--lora-rank and --train-bias-only exclude each other")


class _NumberRule(NamedTuple):
    """A condition that some numeric fields must meet."""

    expected: str  # The condition in words, for the error message.
    is_valid: Callable[[float], bool]
    names: Sequence[str]


_CHOICES = {
    "optimizer": get_args(OptimizerName),
    "reduction": get_args(Reduction),
    "schedule": get_args(ScheduleName),
    "step_scale": get_args(StepScale),
    "backend": get_args(BackendName),
    "precision": get_args(Precision),
    "quantize": get_args(QuantizeMode),
    "io_type": get_args(IOType),
}
_INTEGER_FIELDS = (
    "seed",
    "lora_rank",
    "train_last",
    "batch_size",
    "threads",
    "views",
    "low_res_epochs",
)
_NUMBER_RULES = (
    _NumberRule(
        "0 or more",
        lambda value: value >= 0,
        ("epochs", "seed", "warmup", "head_first", "train_last", "lora_rank"),
    ),
    _NumberRule("0 or more", lambda value: value >= 0, ("views", "low_res_epochs", "l2_sp")),
    _NumberRule("above 0 and at most 1", lambda value: 0 < value <= 1, ("layer_decay",)),
    _NumberRule("above 0", lambda value: value > 0, ("time_budget",)),
    _NumberRule(
        "0 or more", lambda value: value >= 0, ("learning_rate", "weight_decay", "checkpoint_every")
    ),
    _NumberRule("1 or more", lambda value: value >= 1, ("batch_size", "early_stop", "threads")),
    _NumberRule("a whole number", lambda value: value == int(value), _INTEGER_FIELDS),
    _NumberRule(
        "above 0",
        lambda value: value > 0,
        ("epsilon", "clip_norm", "memory_budget", "head_learning_rate", "max_size", "max_arena"),
    ),
    _NumberRule(
        "at least 0 and below 1",
        lambda value: 0 <= value < 1,
        ("validation_split", "momentum", "beta1", "beta2", "label_smoothing", "prune"),
    ),
)


def require_number(name: str, value: Any, is_valid: Callable[[float], bool], expected: str) -> None:
    """Raise a `SettingsError` unless the setting's value is None, or a finite and valid number."""
    try:
        if value is not None and not (math.isfinite(value) and is_valid(value)):
            _reject(name, value, expected)
    except TypeError:
        _reject(name, repr(value), "a number")


def flag_for(name: str) -> str:
    """Return a setting's command-line flag, such as `--batch-size` for `batch_size`."""
    return "--" + name.replace("_", "-")


def format_flags(values: Mapping[str, Any]) -> str:
    """Return settings by name as command-line flags, such as "--epochs 3 --augment"."""
    return " ".join(
        flag_for(name) if value is True else f"{flag_for(name)} {value}"
        for name, value in values.items()
    )


def _get_default(name: str) -> object:
    return getattr(Settings, name)


def list_non_default(settings: Settings, names: Sequence[str]) -> list[str]:
    """Return the field names among `names` whose values differ from their defaults."""
    return [name for name in names if getattr(settings, name) != _get_default(name)]


def settings_to_dict(settings: Settings) -> dict[str, Any]:
    """Return the fields by name, as values that JSON can hold."""
    return {item.name: _to_json_value(getattr(settings, item.name)) for item in fields(settings)}


def _to_json_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        return get_function_name(value)
    return value.item() if hasattr(value, "item") else value  # NumPy scalars have `item`.


def get_function_name(function: Callable[..., object]) -> str:
    """Return the name that reports show for a custom loss, such as "my_loss()"."""
    while isinstance(function, BatchLoss | partial):
        function = function.func
    return f"{getattr(function, '__name__', type(function).__name__)}()"


def split_by_output(setting: Any, name: str = "loss") -> dict[str, Any]:
    """Return the value of `loss` or `loss_weight` as a dictionary by output name.

    `setting` is a dictionary, or one or more values in the command line's form `[OUTPUT=]VALUE`.
    A value that names no output gets the key `OTHER_OUTPUTS`. `name` is for error messages.
    """
    if setting is None:
        return {}
    if isinstance(setting, Mapping):
        for output in setting:
            if not isinstance(output, str):
                _reject(name, repr(output), "keyed by the names of outputs")
        return dict(setting)

    by_output: dict[str, Any] = {}
    items = setting if isinstance(setting, list | tuple) else [setting]
    for item in items:
        output = ""
        value = item
        if isinstance(item, str):
            output, _, value = item.rpartition("=")
        first_value = by_output.setdefault(output or OTHER_OUTPUTS, value)
        if first_value != value:
            raise SettingsError(
                f"{flag_for(name)} is given as both {first_value} and {value}; with several "
                f"outputs, write OUTPUT={value}"
            )
    return by_output


def _normalize_input_size(value: Any) -> tuple[int, int] | None:
    """Return the height and width for one number or two."""
    if value is None:
        return None
    sides = list(value) if isinstance(value, list | tuple) else [value]
    if len(sides) == 1:
        sides *= 2
    is_valid = (isinstance(side, Integral) and 1 <= int(side) <= MAX_INPUT_SIDE for side in sides)
    if len(sides) != 2 or not all(is_valid):
        _reject("input_size", value, f"a side, or a height and width, from 1 to {MAX_INPUT_SIDE:,}")
    return int(sides[0]), int(sides[1])


def _normalize_class_weights(value: Any) -> tuple[float, ...] | str | None:
    """Return None, a name, or the weights of a list or a dictionary in class order."""
    if value is None or (isinstance(value, str) and value in ("balanced", "none")):
        return value
    with suppress(TypeError, KeyError):
        weights = [value[i] for i in range(len(value))] if isinstance(value, Mapping) else [*value]
        if all(0 <= weight < math.inf for weight in weights):
            return tuple(map(float, weights))
    expected = "'balanced', 'none', or a number of 0 or more for each class from 0"
    raise SettingsError(f"--class-weights must be {expected}, not {value}")


def _normalize_losses(value: Any) -> LossChoice | dict[str, LossChoice] | None:
    """Return a dictionary by output name if any output is named, or else the one loss or None."""
    losses = split_by_output(value)
    for loss in losses.values():
        if not callable(loss) and loss not in get_args(LossName):
            _reject("loss", loss, f"one of {', '.join(get_args(LossName))}")
    return losses if losses.keys() - {OTHER_OUTPUTS} else losses.get(OTHER_OUTPUTS)


def _normalize_loss_weights(value: Any) -> dict[str, float] | None:
    """Return the loss weights as floats by output name, or None if there are none."""
    weights = {}
    for output, weight in split_by_output(value, "loss_weight").items():
        number = math.nan
        if isinstance(weight, str | Real):
            with suppress(ValueError):
                number = float(weight)
        if output == OTHER_OUTPUTS or not 0 <= number < math.inf:
            _reject("loss_weight", weight, "OUTPUT=F, with a number of 0 or more")
        weights[output] = number
    return weights or None


def _reject(name: str, value: object, expected: str) -> NoReturn:
    raise SettingsError(f"{flag_for(name)} must be {expected}, not {value}")


class Resizing(NamedTuple):
    """How an image is fitted to a model's input."""

    mode: ResizeMode = "stretch"
    interpolation: Interpolation = "bilinear"
