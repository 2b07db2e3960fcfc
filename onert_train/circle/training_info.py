"""Reading and writing of CIRCLE_TRAINING, the metadata with a circle+ file's training settings.

A circle+ file is a circle file with this entry. Samsung ONE's `onert_train` reads and writes them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import ModelError
from .flatbuffer import Chunk, Table, TableSpec, Vector, parse, serialize
from .schema import ALL_SLOTS, INTS, read_identifier

METADATA_NAME = "CIRCLE_TRAINING"
_IDENTIFIER = b"CTR0"

# Slots of the root table, ModelTraining.
_VERSION = 0
_OPTIMIZER = 1
_OPTIMIZER_OPTIONS_TYPE = 2
_OPTIMIZER_OPTIONS = 3
_LOSS = 4
_LOSS_OPTIONS_TYPE = 5
_LOSS_OPTIONS = 6
_EPOCHS = 7
_BATCH_SIZE = 8
_REDUCTION = 9
_TRAINABLE_OPS = 10
# Slots of the optimizer's options. SGD has only the first.
_LEARNING_RATE = 0
_BETA1 = 1
_BETA2 = 2
_EPSILON = 3

_OPTIONS_SPEC = TableSpec("options", ALL_SLOTS)
_ROOT_SPEC = TableSpec(
    "ModelTraining",
    ALL_SLOTS,
    {_OPTIMIZER_OPTIONS: _OPTIONS_SPEC, _LOSS_OPTIONS: _OPTIONS_SPEC, _TRAINABLE_OPS: INTS},
)

# In the order of the file's enum values, which differ from those of ONE's command line.
_OPTIMIZERS = ("sgd", "adam")
_LOSSES = ("sparse cce", "cce", "mse")
_REDUCTIONS = ("mean", "sum")


@dataclass(frozen=True)
class TrainingInfo:
    """The training settings of a circle+ file. As in the file, a number that is 0 is unset."""

    optimizer: str
    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    loss: str | None
    reduction: str
    batch_size: int
    epochs: int
    trainable_ops: tuple[int, ...]  # Positions of operators in the first subgraph.
    version: int = 0


def _read_enum(table: Table, slot: int, names: tuple[str, ...], subject: str) -> str:
    code = int(table.get(slot, "b"))
    if not 0 <= code < len(names):
        raise ModelError(f"its {subject} has the unknown code {code}")
    return names[code]


def _read_float(table: Table, slot: int) -> float:
    """Return the shortest decimal that rounds to the stored float32, so that 0.1 reads as 0.1."""
    return float(str(np.float32(table.get(slot, "f"))))


def read_training_info(content: Chunk) -> TrainingInfo:
    """Parse the bytes of a CIRCLE_TRAINING entry."""
    try:
        if read_identifier(content) != _IDENTIFIER:
            raise ModelError(f"it lacks the identifier {_IDENTIFIER.decode()}")
        root = parse(content, _ROOT_SPEC)
        options = root.table_or_empty(_OPTIMIZER_OPTIONS)
        # The code 0 is also the default, so it means "sparse cce" only if loss options exist.
        has_loss = root.get(_LOSS, "b") or root.get(_LOSS_OPTIONS_TYPE, "B")
        return TrainingInfo(
            optimizer=_read_enum(root, _OPTIMIZER, _OPTIMIZERS, "optimizer"),
            learning_rate=_read_float(options, _LEARNING_RATE),
            beta1=_read_float(options, _BETA1),
            beta2=_read_float(options, _BETA2),
            epsilon=_read_float(options, _EPSILON),
            loss=_read_enum(root, _LOSS, _LOSSES, "loss") if has_loss else None,
            reduction=_read_enum(root, _REDUCTION, _REDUCTIONS, "reduction"),
            batch_size=root.get(_BATCH_SIZE, "i"),
            epochs=root.get(_EPOCHS, "i"),
            trainable_ops=root.numbers(_TRAINABLE_OPS),
            version=root.get(_VERSION, "I"),
        )
    except ModelError as error:
        raise ModelError(f"its {METADATA_NAME} metadata is damaged: {error}") from None


def renumber_trainable_ops(content: Chunk, new_positions: Mapping[int, int]) -> bytes:
    """Return the entry with its trainable operators renumbered, without those that are gone."""
    root = parse(content, _ROOT_SPEC)
    positions = [new_positions[old] for old in root.numbers(_TRAINABLE_OPS) if old in new_positions]
    root.children[_TRAINABLE_OPS] = Vector.from_values(positions, INTS)
    return b"".join(serialize(root, _IDENTIFIER))


def write_training_info(info: TrainingInfo) -> bytes:
    """Return the bytes of a CIRCLE_TRAINING entry."""
    options = Table().set(_LEARNING_RATE, "f", info.learning_rate)
    if info.optimizer == "adam":
        options.set(_BETA1, "f", info.beta1)
        options.set(_BETA2, "f", info.beta2)
        options.set(_EPSILON, "f", info.epsilon)
    root = Table(
        children={
            _OPTIMIZER_OPTIONS: options,
            _LOSS_OPTIONS: Table(),
            _TRAINABLE_OPS: Vector.from_values(sorted(info.trainable_ops), INTS),
        }
    )
    optimizer = _OPTIMIZERS.index(info.optimizer)
    loss = _LOSSES.index(info.loss or "")
    root.set(_VERSION, "I", info.version)
    root.set(_OPTIMIZER, "b", optimizer)
    root.set(_OPTIMIZER_OPTIONS_TYPE, "B", optimizer + 1)  # A union's type 0 means none.
    root.set(_LOSS, "b", loss)
    root.set(_LOSS_OPTIONS_TYPE, "B", loss + 1)
    root.set(_EPOCHS, "i", info.epochs)
    root.set(_BATCH_SIZE, "i", info.batch_size)
    root.set(_REDUCTION, "b", _REDUCTIONS.index(info.reduction))
    return b"".join(serialize(root, _IDENTIFIER))
