"""Which samples train and which validate."""

import math

import numpy as np

from ..data.dataset import Dataset, split_positions
from ..errors import SettingsError
from ..settings import Settings
from .objectives import class_indices
from .results import Observer
from .task import Task


def split(task: Task, settings: Settings, observer: Observer) -> tuple[Dataset, Dataset | None]:
    dataset, given = task.dataset, task.data._contents.validation
    if not settings.validation_split:
        return dataset, task.bind(given) if given else None
    if task.data._validation:
        raise SettingsError("--validation-data and --validation-split exclude each other")
    if given:
        observer.on_note("The data's own validation part is left out, since a split was asked for.")
    objective, labels = task.objectives[0], None
    if objective.metric and math.prod(objective.port.sample_shape) == objective.classes.size:
        labels = class_indices(objective, dataset.targets[0], dataset.rows)[:, 0]
    seed = settings.seed if settings.shuffle else None
    kept, held = split_positions(len(dataset), settings.validation_split, labels, seed)
    for side, positions in ("training", kept), ("validation", held):
        if labels is not None and len(missing := np.setdiff1d(labels, labels[positions])):
            why = "" if settings.shuffle else ", which without shuffling is cut from the end"
            shown = ", ".join(map(str, missing[:10]))
            observer.on_note(
                f"Warning: the {side} part of the split{why} misses the classes {shown}."
            )
    return dataset.subset(kept), dataset.subset(held)
