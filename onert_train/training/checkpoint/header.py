"""A checkpoint's JSON header: which run it belongs to, and how far that run has come."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...data.sampler import Sampler
from ...settings import Settings, flag_for, settings_to_dict
from ...transforms.quantization.requantize import QuantizationOverrides
from ..callbacks.base import CallbackState
from ..progress import Progress
from ..recipe import AUTOMATIC_FIELDS, Recipe
from ..results import Epoch
from ..run import Run
from ..setup import TrainingSetup

# These settings may differ when a run is resumed. The teacher's contents count as data.
_CHANGEABLE_SETTINGS = (
    "epochs",
    "checkpoint_dir",
    "checkpoint_every",
    "log",
    "profile",
    "allow_worse",
    "teacher",
    "threads",
    "backend",
    "memory_budget",
    "distributed",
)
WEIGHTS = "weights"
"""The name of the array that holds the trainer's weights."""


def digest_model(setup: TrainingSetup) -> str:
    """Return the hash of the model that a run starts from."""
    return (setup.float_source or setup.state).digest()


def _fill_neutral_values(settings: Settings) -> Settings:
    """Return the settings with the values that unset ones stand for, so that both compare equal."""
    return replace(
        settings,
        label_smoothing=settings.label_smoothing or 0.0,
        precision=settings.precision or "float32",
        views=settings.views or 0,
        low_res_epochs=settings.low_res_epochs or 0,
    )


def identify_run(setup: TrainingSetup, settings: Settings) -> dict[str, Any]:
    """Return the digests and settings that must be equal for a run to resume from a checkpoint."""
    # A feed reads one input or target of the dataset.
    digest_feed = cache(lambda feed: feed.digest())  # Training and validation may share one.

    def digest_samples(sampler: Sampler | None) -> list[str]:
        if not sampler:
            return []
        digests = [digest_feed(feed) for feed in sampler.feeds.values()]
        if sampler.sample_weights is not None:
            digests.append(hashlib.sha256(sampler.sample_weights.data).hexdigest())
        return digests

    settings = _fill_neutral_values(settings)
    fixed = {k: v for k, v in settings_to_dict(settings).items() if k not in _CHANGEABLE_SETTINGS}
    return {
        "model": digest_model(setup),
        "data": digest_samples(setup.training),
        "validation data": digest_samples(setup.validation),
        "keeps classes": setup.keeps_absent_classes,
        "settings": {**fixed, **setup.state.edits, **setup.task.preprocessing_options},
    }


def list_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Describe how two identities differ. A setting that a checkpoint lacks had its default."""
    parts = ("model", "data", "validation data")
    differences = [f"the {part} differs" for part in parts if saved[part] != current[part]]
    defaults = settings_to_dict(_fill_neutral_values(Settings()))
    old = defaults | saved["settings"]
    new = defaults | current["settings"]
    if "input_mean" not in old and (new.get("input_mean"), new.get("input_std")) == ([0], [1]):
        # `--input-range 0..255` leaves the inputs as they are, like a run without a scaling.
        old |= {"input_mean": [0], "input_std": [1]}
    for name in old | new:
        if old.get(name) != new.get(name):
            differences.append(f"{flag_for(name)} was {old.get(name)} and is {new.get(name)}")
    return differences


class SavedRun(NamedTuple):
    """The checked contents of a header."""

    progress: Progress
    recipe: dict[str, Any]  # The learning rate, schedule and other `AUTOMATIC_FIELDS`.
    step_count: int
    optimizer_reset_step: int
    quantization: Mapping[str, QuantizationOverrides]  # By the name of the array of weights.
    callback_values: Mapping[str, Mapping[str, float]]  # By the callback's name.


def make_header(run: Run, states: Mapping[str, CallbackState]) -> dict[str, Any]:
    """Return the header without the identity. `states` are the callbacks', by name.

    The keys are fixed by the file format, so some differ from the names in the code.
    """
    trainer, progress = run.trainer, run.progress
    quantization = {WEIGHTS: trainer.quantization}
    for name, state in states.items():
        if state.weights:
            quantization[name] = state.weights.quantization
    return {
        "grids": {name: overrides for name, overrides in quantization.items() if overrides},
        "recipe": {name: getattr(trainer.recipe, name) for name in AUTOMATIC_FIELDS},
        "chosen settings": run.setup.recipe_settings,
        "progress": {
            "stage": progress.stage,
            "head": progress.head and asdict(progress.head),
            "history": [asdict(epoch) for epoch in progress.history],
            "step": progress.step,
            "sums": [] if progress.sums is None else progress.sums.tolist(),
            "seconds": progress.seconds,
        },
        "updates": trainer.step_count,
        "forgotten": trainer.optimizer_reset_step,
        "callbacks": {name: state.values for name, state in states.items() if state.values},
    }


def parse_header(header: Mapping[str, Any], settings: Settings) -> SavedRun:
    """Convert a header's values. A malformed one raises one of Python's own errors."""
    saved = header["progress"]
    progress = Progress(
        history=[Epoch(**epoch) for epoch in saved["history"]],
        step=int(saved["step"]),
        sums=np.array(saved["sums"], np.float64) if saved["step"] else None,
        seconds=float(saved["seconds"]),
        stage="head" if saved["stage"] == "head" else "main",
        head=saved["head"] and Epoch(**saved["head"]),
    )
    # The values pass through `Settings`, which checks their ranges.
    recipe = Recipe.from_settings(
        replace(settings, **{name: header["recipe"][name] for name in AUTOMATIC_FIELDS})
    )
    quantization = {
        name: {int(index): (float(scale), int(zero)) for index, (scale, zero) in tensors.items()}
        for name, tensors in header.get("grids", {}).items()
    }
    callback_values = {
        name: {key: float(value) for key, value in values.items()}
        for name, values in header["callbacks"].items()
    }
    return SavedRun(
        progress=progress,
        recipe={name: getattr(recipe, name) for name in AUTOMATIC_FIELDS},
        step_count=int(header["updates"]),
        optimizer_reset_step=int(header["forgotten"]),
        quantization=quantization,
        callback_values=callback_values,
    )
