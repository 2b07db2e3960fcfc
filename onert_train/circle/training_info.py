"""The CIRCLE_TRAINING metadata that makes a circle file a circle+ file."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import ModelError
from .schema import ANY, INTS
from .tree import Chunk, Layout, Table, Vector, parse, serialize

METADATA_NAME = "CIRCLE_TRAINING"
_IDENTIFIER = b"CTR0"
_VERSION, _OPTIMIZER, _OPTIMIZER_TYPE, _OPTIMIZER_OPTIONS, _LOSS, _LOSS_TYPE = range(6)
_LOSS_OPTIONS, _EPOCHS, _BATCH_SIZE, _REDUCTION, _TRAINABLE = range(6, 11)
_OPTIONS = Layout("options", ANY)
_LAYOUT = Layout(
    "ModelTraining", ANY, {_OPTIMIZER_OPTIONS: _OPTIONS, _LOSS_OPTIONS: _OPTIONS, _TRAINABLE: INTS}
)

# In the order of the file's codes, which are not those of upstream's command line.
_OPTIMIZERS = ("sgd", "adam")
_LOSSES = ("sparse cce", "cce", "mse")
_REDUCTIONS = ("mean", "sum")


@dataclass(frozen=True)
class TrainingInfo:
    """As in the file, a number that is 0 is unset."""

    optimizer: str
    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    loss: str | None
    reduction: str
    batch_size: int
    epochs: int
    trainable_ops: tuple[int, ...]
    version: int = 0


def read_training_info(content: Chunk) -> TrainingInfo:
    def named(slot: int, names: tuple[str, ...], what: str) -> str:
        if not 0 <= (code := root.get(slot, "b")) < len(names):
            raise ModelError(f"its {what} has the unknown code {code}")
        return names[int(code)]

    try:
        if bytes(content[4:8]) != _IDENTIFIER:
            raise ModelError("it does not start as such a buffer does")
        root = parse(content, _LAYOUT)
        options = root.table(_OPTIMIZER_OPTIONS) or Table()
        # The shortest decimal with the same float32, so that a stored 0.1 reads as 0.1.
        rate, beta1, beta2, epsilon = (
            float(str(np.float32(options.get(i, "f")))) for i in range(4)
        )
        has_loss = root.get(_LOSS, "b") or root.get(_LOSS_TYPE, "B")
        return TrainingInfo(
            named(_OPTIMIZER, _OPTIMIZERS, "optimizer"),
            rate,
            beta1,
            beta2,
            epsilon,
            named(_LOSS, _LOSSES, "loss") if has_loss else None,
            named(_REDUCTION, _REDUCTIONS, "reduction"),
            root.get(_BATCH_SIZE, "i"),
            root.get(_EPOCHS, "i"),
            root.numbers(_TRAINABLE),
            root.get(_VERSION, "I"),
        )
    except ModelError as error:
        raise ModelError(f"its {METADATA_NAME} metadata is damaged: {error}") from None


def renumbered(content: Chunk, positions: Mapping[int, int]) -> bytes:
    """With the trainable operators at their new positions, less those that have none."""
    root = parse(content, _LAYOUT)
    kept = [positions[index] for index in root.numbers(_TRAINABLE) if index in positions]
    root.children[_TRAINABLE] = Vector.of(kept, INTS)
    return b"".join(serialize(root, _IDENTIFIER))


def write_training_info(info: TrainingInfo) -> bytes:
    optimizer, loss = _OPTIMIZERS.index(info.optimizer), _LOSSES.index(info.loss or "")
    numbers = (info.learning_rate, info.beta1, info.beta2, info.epsilon)
    options = Table()
    for slot, number in enumerate(numbers if info.optimizer == "adam" else numbers[:1]):
        options.set(slot, "f", number)
    trainable = Vector.of(sorted(info.trainable_ops), INTS)
    root = Table(
        children={_OPTIMIZER_OPTIONS: options, _LOSS_OPTIONS: Table(), _TRAINABLE: trainable}
    )
    root.set(_VERSION, "I", info.version).set(_EPOCHS, "i", info.epochs)
    root.set(_OPTIMIZER, "b", optimizer).set(_OPTIMIZER_TYPE, "B", optimizer + 1)
    root.set(_LOSS, "b", loss).set(_LOSS_TYPE, "B", loss + 1)
    root.set(_BATCH_SIZE, "i", info.batch_size).set(
        _REDUCTION, "b", _REDUCTIONS.index(info.reduction)
    )
    return b"".join(serialize(root, _IDENTIFIER))
