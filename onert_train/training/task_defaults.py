"""Chooses the epochs, batch size and augmentation from the task's defaults and the data's size."""

import math
from collections.abc import Mapping
from typing import Any

from ..data.audio.feed import AudioFeed
from ..data.sampler import Sampler
from ..messages import Notifier
from ..settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, format_flags
from ..tasks.base import TaskContext
from ..tasks.bound_task import BoundTask

_WINDOWS_SEEN = 3000  # Of audio or of sensor recordings.
# Short clips must be heard in many places and noises. Such runs last as long as their cost allows.
_MIXED_CLIPS_SEEN = 24_000
_MAX_FLOPS_FOR_MIXED_CLIPS = 1e13
# A word-embedding model learns each word from the few texts that have it, and converges only after
# about this many. A transformer needs few epochs, and the limit on their cost keeps it at those.
_TEXTS_SEEN = 120_000
_MAX_FLOPS_FOR_MORE_TEXTS = 1e12
_ADDED_CLASSES_DIVISOR = 3
_MAX_EPOCHS = 100
_MAX_FLOPS = 5e13  # For a whole run: under ten minutes on two cores.
_FORWARD_PASSES_PER_STEP = 3  # What a training step costs.
_MIN_RECOVERY_STEPS = 60  # To win back what quantization lost, however few the samples.


def choose_task_settings(context: TaskContext, task: BoundTask, sampler: Sampler) -> dict[str, Any]:
    """Return values for settings that the user left open, where they differ from the usual ones."""
    settings = context.settings
    chosen = task.choose_settings(sampler, settings)
    if chosen is None:
        chosen = {} if task.is_synthetic else _apply_defaults(context, task, sampler)
    if task.recovers_precision and settings.epochs is None:
        batch_size = chosen.get("batch_size", settings.batch_size or DEFAULT_BATCH_SIZE)
        min_epochs = math.ceil(_MIN_RECOVERY_STEPS / math.ceil(len(sampler) / batch_size))
        chosen["epochs"] = max(chosen.get("epochs", DEFAULT_EPOCHS), min_epochs)
    usual = {"epochs": DEFAULT_EPOCHS, "batch_size": DEFAULT_BATCH_SIZE}
    return {
        name: value
        for name, value in chosen.items()
        if value != usual.get(name, getattr(settings, name))
    }


def report_task_settings(chosen: Mapping[str, Any], notifier: Notifier) -> None:
    """Show the chosen settings as the flags that would give the same run."""
    if chosen:
        notifier.info(f"Chosen for this task: {format_flags(chosen)}")


def has_mixable_clips(task: BoundTask, sampler: Sampler) -> bool:
    """Return whether the samples are short clips that augmentation would move and add noise to."""
    feed = sampler.window_feed
    return isinstance(feed, AudioFeed) and feed.has_short_clips and task.allows_noise


def _apply_defaults(context: TaskContext, task: BoundTask, sampler: Sampler) -> dict[str, Any]:
    """Return the task's default batch size and augmentation, and as many epochs as time allows."""
    settings = context.settings
    windows = sampler.window_feed
    has_texts = any(feed.column.texts for feed in sampler.inputs)
    defaults = task.defaults
    if windows:
        defaults = defaults._replace(samples_seen=_WINDOWS_SEEN, augment=True)
    chosen: dict[str, Any] = {}
    if defaults.batch_size and settings.batch_size is None:
        chosen["batch_size"] = defaults.batch_size
    can_augment = windows or any(feed.is_augmented for feed in sampler.inputs)
    if defaults.augment and can_augment and settings.augment is None:
        chosen["augment"] = True
    selects_layers = settings.train or settings.freeze or settings.lora_rank or settings.train_last
    if task.objectives[0].trains_only_heads and not selects_layers:
        chosen["train_last"] = 1
    if settings.epochs is not None or not (defaults.samples_seen or has_texts):
        return chosen

    sample_flops = max(1, sum(context.state.report.flops.values()) // task.ports.batch_size)
    step_flops = _FORWARD_PASSES_PER_STEP * sample_flops
    samples_seen = defaults.samples_seen
    if task.objectives[0].may_forget:
        samples_seen //= _ADDED_CLASSES_DIVISOR
    if has_mixable_clips(task, sampler) and settings.augment is not False:
        affordable_clips = int(_MAX_FLOPS_FOR_MIXED_CLIPS / (step_flops * task.time_steps))
        samples_seen = max(samples_seen, min(_MIXED_CLIPS_SEEN, affordable_clips))
    if has_texts and step_flops * _TEXTS_SEEN <= _MAX_FLOPS_FOR_MORE_TEXTS:
        samples_seen = _TEXTS_SEEN
    wanted = min(max(math.ceil(samples_seen / len(sampler)), DEFAULT_EPOCHS), _MAX_EPOCHS)
    affordable = int(_MAX_FLOPS / (step_flops * len(sampler)))
    chosen["epochs"] = min(wanted, max(affordable, 1 if has_texts else DEFAULT_EPOCHS))
    if has_texts and context.state.new_head and not selects_layers and not affordable:
        chosen |= {"epochs": wanted, "train_last": 1}
        context.notifier.info(
            "An epoch over all layers would take long, so only the new head trains; "
            "with --epochs, all do."
        )
    return chosen
