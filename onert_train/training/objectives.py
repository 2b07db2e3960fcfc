"""Chooses each output's loss from the model's ending and the targets."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from ..data.columns import Column
from ..data.dataset import Dataset, Feed
from ..data.inputs import Notify
from ..data.ports import Port
from ..data.targets import (
    Classes,
    LabelFeed,
    as_numbers,
    class_names,
    describe_values,
    last_axis,
    require_probabilities,
    target_feed,
)
from ..errors import DataError, SettingsError
from ..kernels.arrays import Array, blocks
from ..settings import Settings
from .logits import Ending
from .losses import Objective


def known_classes(port: Port, ending: Ending) -> Classes | None:
    fits = ending.classes and math.prod(port.sample_shape) % math.prod(ending.classes) == 0
    return ending.classes if fits else None


def loss_without_data(ending: Ending) -> str:
    return {"softmax": "cce", "logistic": "bce", None: "mse"}[ending.squash]


def choose_objective(
    port: Port,
    ending: Ending,
    column: Column,
    loss: str | None,
    labels: Sequence[str],
    notify: Notify,
) -> tuple[Objective, Feed]:
    """`labels` are the model's own names for its classes."""
    known, found = known_classes(port, ending), class_names(column)
    names = (
        list(labels) if found and set(found) <= set(labels) and not found[0].isdigit() else found
    )
    feed = target_feed(as_numbers(column, names), port, known)
    metric: Literal["argmax", "threshold"] | None
    if isinstance(feed, LabelFeed):
        classes, metric = feed.classes, "argmax"
        loss = loss or ("bce" if ending.squash == "logistic" else "cce")
    else:
        classes = known or last_axis(port.sample_shape)
        form = describe_values(feed.column, classes)
        is_labels = (form.is_binary and feed.column.dtype.kind != "f") or bool(names)
        if not loss and ending.squash:
            loss = loss_without_data(ending) if form.is_unit else "mse"
        loss = loss or ("cce" if form.is_one_hot else "bce" if is_labels else "mse")
        metric = "threshold" if form.is_binary and (loss == "bce" or ending.squash) else None
        metric = "argmax" if loss == "cce" or form.is_one_hot else metric
    if loss == "cce" and classes.size == 1:
        raise SettingsError(
            f"the output '{port.name}' has one class, so its cross-entropy is always 0; use --loss "
            "bce"
        )
    if loss in ("cce", "bce"):
        require_probabilities(feed, loss)
    count = max(classes.size, 2)
    if len(names) > count or (names and classes.size > 1 and not isinstance(feed, LabelFeed)):
        raise DataError(
            f"{column.origin} has {len(names)} classes, but the output '{port.name}' has room for "
            f"{count}; use --num-classes {len(names)}"
        )
    if found:
        listing = ", ".join(f"{names.index(name)} {name}" for name in found[:20])
        notify(f"Classes: {listing}{', ...' * (len(found) > 20)}.")
    if 0 < len(names) < count:
        notify(
            f"Warning: the data has {len(names)} classes and the model {count}, so its other "
            f"outputs and its label file go stale. --num-classes {len(names)} replaces the head."
        )
    names = names or list(labels if len(labels) == count else ())
    return Objective(port, loss, classes, metric, tuple(names)), feed


def class_indices(objective: Objective, feed: Feed, rows: Array) -> Array:
    """Each row's class at each of its positions, as (rows, positions)."""
    size = math.prod(objective.port.sample_shape)
    parts = []
    for block in blocks(len(rows), max(1, (1 << 18) // size)):
        dense = np.empty((block.stop - block.start, *objective.port.sample_shape), np.float32)
        feed.fill(rows[block], dense, None)
        by_class = objective.classes.view(dense)
        indices = by_class.argmax(axis=2) if objective.classes.size > 1 else by_class > 0.5
        parts.append(indices.reshape(len(dense), -1).astype(np.int32))
    return np.concatenate(parts)


def for_training(
    objectives: Sequence[Objective], dataset: Dataset, settings: Settings
) -> list[Objective]:
    """With label smoothing and class weights, which validation leaves out."""
    if settings.label_smoothing and not any(o.loss in ("cce", "bce") for o in objectives):
        raise SettingsError("--label-smoothing needs a cross-entropy loss")
    if settings.class_weights and not any(o.metric for o in objectives):
        raise SettingsError("--class-weights needs class labels")
    return [
        replace(
            objective,
            smoothing=settings.label_smoothing * (objective.loss in ("cce", "bce")),
            class_weights=_class_weights(objective, feed, dataset.rows, settings),
        )
        for objective, feed in zip(objectives, dataset.targets, strict=True)
    ]


def _class_weights(
    objective: Objective, feed: Feed, rows: Array, settings: Settings
) -> tuple[float, ...]:
    given, count = settings.class_weights, max(objective.classes.size, 2)
    if not given or not objective.metric:
        return ()
    if objective.metric == "threshold" and objective.classes.size > 1:
        raise SettingsError(
            "--class-weights needs one class per sample, but the targets have several"
        )
    if isinstance(given, str):
        counts = np.zeros(count)
        for block in blocks(len(rows), 256):
            counts += np.bincount(
                class_indices(objective, feed, rows[block]).ravel(), minlength=count
            )
        return tuple((counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist())
    if len(given) != count:
        raise SettingsError(
            f"--class-weights has {len(given)} values, but '{objective.port.name}' has {count} "
            "classes"
        )
    return tuple(given)
