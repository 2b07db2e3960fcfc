"""What a job chooses where the user has left the epochs, the batch and the augmentation open."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..data.columns import Notify
from ..data.source import Source
from ..settings import Settings, Usual, flag
from .objective import Habit
from .task import Task

_OF_SOUNDS = Habit(samples=3000, augments=True)
_MOST_EPOCHS, _PASSES = 100, 3  # A step costs three forward passes.
_STEPS_TO_RECOVER = 60  # What rounding has lost, however few the samples.
_MOST_FLOPS = 5e13  # Under ten minutes on two cores.


def usual_settings(
    task: Task, source: Source, flops: int, has_new_head: bool, settings: Settings, notify: Notify
) -> dict[str, Any]:
    """By name, those that differ from the given ones. `flops` are of one sample's forward pass."""
    chosen = task.own_settings(source, settings)
    if chosen is None:
        chosen = (
            {}
            if task.is_synthetic
            else _by_habit(task, source, flops, has_new_head, settings, notify)
        )
    if task.recovers and isinstance(settings.epochs, Usual):
        steps = math.ceil(len(source) / chosen.get("batch_size", settings.batch_size))
        fewest = math.ceil(_STEPS_TO_RECOVER / steps)
        chosen["epochs"] = max(chosen.get("epochs", settings.epochs), fewest)
    return {name: value for name, value in chosen.items() if value != getattr(settings, name)}


def adopted(chosen: Mapping[str, Any], settings: Settings, notify: Notify) -> Settings:
    if chosen:
        flags = (
            flag(name) if value is True else f"{flag(name)} {value}"
            for name, value in chosen.items()
        )
        notify(f"Chosen for this job: {' '.join(flags)}")
    return replace(settings, **chosen)


def _by_habit(
    task: Task, source: Source, flops: int, has_new_head: bool, settings: Settings, notify: Notify
) -> dict[str, Any]:
    has_sounds = source.part_counts is not None
    has_texts = any(feed.column.texts for feed in source.inputs)
    habit = _OF_SOUNDS if has_sounds else task.objectives[0].habit
    chosen = dict[str, Any]()
    if habit.batch_size and isinstance(settings.batch_size, Usual):
        chosen["batch_size"] = habit.batch_size
    can_vary = has_sounds or any(feed.is_augmented for feed in source.inputs)
    if habit.augments and can_vary and settings.augment is None:
        chosen["augment"] = True
    if isinstance(settings.epochs, Usual) and (habit.samples or has_texts):
        wanted = min(max(math.ceil(habit.samples / len(source)), settings.epochs), _MOST_EPOCHS)
        affordable = int(_MOST_FLOPS / (_PASSES * max(flops, 1) * len(source)))
        chosen["epochs"] = min(wanted, max(affordable, 1 if has_texts else settings.epochs))
        is_open = not (
            settings.train or settings.freeze or settings.lora_rank or settings.train_last
        )
        if has_texts and has_new_head and is_open and not affordable:
            chosen |= {"epochs": wanted, "train_last": 1}
            notify(
                "An epoch over all layers would take long, so only the new head trains; "
                "with --epochs, all do."
            )
    return chosen
