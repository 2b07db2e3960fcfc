"""Settings to and from a circle+ file's metadata."""

from typing import Any

from ..circle import schema
from ..circle.training_info import (
    METADATA_NAME,
    TrainingInfo,
    read_training_info,
    write_training_info,
)
from ..circle.tree import Chunk
from ..edits.selection import match_operations, selected_operations
from ..errors import ModelError, SettingsError
from ..settings import Settings
from ..training.fit import Run
from ..training.network import Network


def stored_info(network: Network) -> TrainingInfo | None:
    content = network.source.metadata.get(METADATA_NAME)
    try:
        return None if content is None else read_training_info(content.data)
    except ModelError as error:
        raise ModelError(f"{network.name}: {error}") from None


def stored_settings(network: Network) -> dict[str, Any]:
    """The settings that the file sets, by their names in `Settings`."""
    info = stored_info(network)
    if info is None:
        return {}
    values = vars(info) | {"loss": info.loss and info.loss.removeprefix("sparse ")}
    values["train"] = (",".join(map(str, info.trainable_ops)),) if info.trainable_ops else ()
    settings: dict[str, Any] = {
        name: value for name, value in values.items() if value and hasattr(Settings, name)
    }
    try:
        match_operations(network.source.graph, Settings(**settings).train)
    except SettingsError as error:
        raise ModelError(
            f"{network.name}: its {METADATA_NAME} metadata is not usable: {error}"
        ) from None
    return settings


def stored_operator_count(network: Network) -> int:
    """The stored selection as a value of `--num_of_trainable_ops`."""
    info = stored_info(network)
    count = len(set(info.trainable_ops)) if info else 0
    return -1 if count in (0, len(network.source.graph.operations)) else count


def last_operators(network: Network, count: int) -> dict[str, Any]:
    """The settings for `--num_of_trainable_ops`, which counts operators without weights too."""
    total = len(network.source.graph.operations)
    if not -1 <= count <= total:
        raise SettingsError(f"--num_of_trainable_ops must be from -1 to {total}, not {count}")
    if count == 0:
        return {"train": (), "train_last": 0}
    return {"train": () if count == -1 else (f"{total - count}-{total - 1}",)}


def require_expressible(run: Run) -> None:
    losses, optimizer = (
        {objective.loss for objective in run.task.objectives},
        run.settings.optimizer,
    )
    if optimizer == "adamw" or len(losses) > 1 or not losses <= {"cce", "mse"}:
        raise SettingsError(
            f"circle+ holds sgd or adam with one loss, cce or mse; this run has {optimizer} with "
            f"{' and '.join(sorted(losses))}"
        )


def export_circle(network: Network, metadata: dict[str, bytes] | None = None) -> list[Chunk]:
    """Always marked as circle, as upstream does for a TFLite source too."""
    first, *rest = network.serialized(metadata)
    return [first[:4], schema.CIRCLE, first[8:], *rest]


def export_circle_plus(run: Run, settings: Settings) -> list[Chunk]:
    network, graph = run.task.network, run.prepared.graph
    chosen = selected_operations(graph, run.prepared.parameters, graph.outputs, settings)
    earlier = stored_info(network)
    info = TrainingInfo(
        optimizer=settings.optimizer,
        learning_rate=settings.learning_rate or 0,
        beta1=settings.beta1,
        beta2=settings.beta2,
        epsilon=settings.epsilon,
        loss=run.task.objectives[0].loss,
        reduction=settings.reduction,
        batch_size=settings.batch_size,
        epochs=0,
        trainable_ops=tuple(operation.index for operation in chosen),
        version=earlier.version if earlier else 0,
    )
    return export_circle(network, {METADATA_NAME: write_training_info(info)})
