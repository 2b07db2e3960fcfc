"""Conversion between `Settings` and the training settings stored in a circle+ file.

A circle+ file is a circle model with a CIRCLE_TRAINING metadata entry (see `TrainingInfo`).

"Upstream" is `onert_train`, the training tool of Samsung ONE.
"""

from typing import Any

from ..circle import schema
from ..circle.flatbuffer import Chunk
from ..circle.training_info import (
    METADATA_NAME,
    TrainingInfo,
    read_training_info,
    write_training_info,
)
from ..errors import ModelError, SettingsError
from ..settings import DEFAULT_BATCH_SIZE, Settings
from ..state import ModelState
from ..training.results import RunInfo
from ..training.setup import make_layer_selection
from ..transforms.export import serialize_model
from ..transforms.freezing import match_operations, select_operations
from ..transforms.trainable import TrainableGraph
from .losses import LOSS_TITLES

_ALL_OPERATORS = -1  # The value of `--num_of_trainable_ops` that trains everything.


def _count_operators(state: ModelState) -> int:
    """Return the number of operators in the file's first subgraph, the only one upstream trains."""
    return len(state.file.subgraphs[0].operations)


def read_stored_info(state: ModelState) -> TrainingInfo | None:
    """Return the model's circle+ training settings, or None if it has none."""
    content = state.file.metadata.get(METADATA_NAME)
    if content is None:
        return None
    try:
        return read_training_info(content.data)
    except ModelError as error:
        raise ModelError(f"{state.name}: {error}") from None


def read_stored_settings(state: ModelState) -> dict[str, Any]:
    """Return the values that a circle+ file sets, as keyword arguments for `Settings`."""
    info = read_stored_info(state)
    if info is None:
        return {}
    values: dict[str, Any] = {
        "optimizer": info.optimizer,
        "learning_rate": info.learning_rate,
        "beta1": info.beta1,
        "beta2": info.beta2,
        "epsilon": info.epsilon,
        "loss": info.loss.removeprefix("sparse ") if info.loss else None,
        "reduction": info.reduction,
        "batch_size": info.batch_size,
        "epochs": info.epochs,
        "train": (",".join(map(str, info.trainable_ops)),) if info.trainable_ops else (),
    }
    settings = {name: value for name, value in values.items() if value}  # 0 means unset.
    try:
        match_operations(state.file.graph, Settings(**settings).train)  # Only to validate them.
    except SettingsError as error:
        raise ModelError(
            f"{state.name}: its {METADATA_NAME} metadata is not usable: {error}"
        ) from None
    return settings


def read_num_trainable_ops(state: ModelState) -> int:
    """Return how many operators a circle+ file trains, as a value of `--num_of_trainable_ops`."""
    info = read_stored_info(state)
    count = len(set(info.trainable_ops)) if info else 0
    return _ALL_OPERATORS if count in (0, _count_operators(state)) else count


def select_last_operators(state: ModelState, count: int) -> dict[str, Any]:
    """Return the `Settings` arguments that train the last `count` operators, or all for -1.

    This is `--num_of_trainable_ops`, which also counts operators without weights.
    """
    total = _count_operators(state)
    if count == _ALL_OPERATORS:
        return {"train": ()}
    if not 0 <= count <= total:
        raise SettingsError(f"--num_of_trainable_ops must be from -1 to {total}, not {count}")
    if count == 0:
        return {"train": (), "train_last": 0}
    return {"train": (f"{total - count}-{total - 1}",)}


def check_circle_plus_support(run: RunInfo) -> None:
    """Raise `SettingsError` unless circle+ can store the run's optimizer and loss."""
    losses = set(run.losses.values())
    optimizer = run.settings.optimizer
    if optimizer == "adamw" or len(losses) > 1 or not losses <= LOSS_TITLES.keys():
        raise SettingsError(
            f"circle+ holds sgd or adam with one loss, {' or '.join(sorted(LOSS_TITLES))}; this "
            f"run has {optimizer} with {' and '.join(sorted(losses))}"
        )


def export_circle(state: ModelState, metadata: dict[str, bytes] | None = None) -> list[Chunk]:
    """Return the model's bytes with the circle identifier. Upstream sets it for TFLite too."""
    header, *rest = serialize_model(state, metadata)
    # Bytes 4 to 7 of a flatbuffer are its file identifier.
    return [header[:4], schema.CIRCLE, header[8:], *rest]


def export_circle_plus(state: ModelState, trainable: TrainableGraph, run: RunInfo) -> list[Chunk]:
    """Return the model's bytes as a circle+ file that stores the settings of `run`."""
    settings = run.settings
    graph = trainable.graph
    trained = select_operations(
        graph, trainable.parameters, graph.outputs, make_layer_selection(settings)
    )
    previous = read_stored_info(state)
    info = TrainingInfo(
        optimizer=settings.optimizer,
        learning_rate=settings.learning_rate or 0,
        beta1=settings.beta1,
        beta2=settings.beta2,
        epsilon=settings.epsilon,
        loss=next(iter(run.losses.values())),
        reduction=settings.reduction,
        batch_size=settings.batch_size or DEFAULT_BATCH_SIZE,
        epochs=0,
        trainable_ops=tuple(op.index for op in trained if op.index < _count_operators(state)),
        version=previous.version if previous else 0,
    )
    return export_circle(state, {METADATA_NAME: write_training_info(info)})
