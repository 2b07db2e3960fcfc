"""What a checkpoint says of its run: which one it is, and where it stands."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..data.source import Source
from ..edits.requantize import Grids
from ..settings import Settings, as_plain, flag
from .learner import Learner
from .problem import Problem
from .progress import Progress
from .recipe import CHOSEN, Recipe
from .results import Epoch

# These may change between the parts of a run. The teacher's contents count as data.
_FREE = ("epochs", "checkpoint_dir", "checkpoint_every", "log", "profile", "teacher")
_FREE_MACHINE = ("threads", "backend", "memory_budget", "distributed")


def identify(problem: Problem, settings: Settings) -> dict[str, Any]:
    """What makes this run the run that it is, as JSON holds it."""
    sources = [source for source in (problem.training, problem.validation) if source]
    digests = {feed: feed.digest() for feed in {f for s in sources for f in s.feeds.values()}}

    def digests_of(source: Source | None) -> list[str]:
        weights = [] if not source or source.sample_weights is None else [source.sample_weights]
        own = [digests[feed] for feed in source.feeds.values()] if source else []
        return [*own, *(hashlib.sha256(array.data).hexdigest() for array in weights)]

    given = {name: v for name, v in as_plain(settings).items() if name not in _FREE + _FREE_MACHINE}
    state, task = problem.state, problem.task
    return {
        "model": (problem.origin or state).digest(),
        "data": digests_of(problem.training),
        "validation data": digests_of(problem.validation),
        "settings": {**given, **state.edits, **task.scaling},
    }


def differences_between(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """A setting that a checkpoint does not know had its default."""
    before, now = (as_plain(Settings()) | identity["settings"] for identity in (saved, current))
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    found = [f"{flag(name)} was {before.get(name)} and is {now.get(name)}" for name in changed]
    parts = [part for part in ("model", "data", "validation data") if saved[part] != current[part]]
    return [*(f"the {part} differs" for part in parts), *found]


class Saved(NamedTuple):
    progress: Progress  # Without its weights.
    recipe: dict[str, Any]  # The chosen part.
    updates: int
    forgotten: int
    fallback: tuple[float, float] | None  # Its lowest loss and factor.
    grids: Mapping[str, Grids]  # By the name of the weights that they go with.


def header_of(learner: Learner, progress: Progress) -> dict[str, Any]:
    fallback = progress.fallback
    kept = {"weights": learner, "best": progress.best, "fallback": fallback and fallback.weights}
    return {
        "grids": {name: own.grids for name, own in kept.items() if own and own.grids},
        "recipe": {name: getattr(learner.recipe, name) for name in CHOSEN},
        "progress": {
            "stage": progress.stage,
            "head": progress.head and vars(progress.head),
            "history": list(map(vars, progress.history)),
            "step": progress.step,
            "sums": [] if progress.sums is None else progress.sums.tolist(),
            "seconds": progress.seconds,
        },
        "updates": learner.updates,
        "forgotten": learner.forgotten,
        "fallback": fallback and {"lowest_loss": fallback.lowest_loss, "factor": fallback.factor},
    }


def parse_header(header: Mapping[str, Any], settings: Settings) -> Saved:
    saved, fallback = header["progress"], header["fallback"]
    recipe = Recipe.plain(replace(settings, **{name: header["recipe"][name] for name in CHOSEN}))
    progress = Progress(
        [Epoch(**epoch) for epoch in saved["history"]],
        int(saved["step"]),
        np.array(saved["sums"], np.float64) if saved["step"] else None,
        float(saved["seconds"]),
        "head" if saved["stage"] == "head" else "main",
        saved["head"] and Epoch(**saved["head"]),
    )
    return Saved(
        progress,
        {name: getattr(recipe, name) for name in CHOSEN},
        int(header["updates"]),
        int(header["forgotten"]),
        fallback and (float(fallback["lowest_loss"]), float(fallback["factor"])),
        {
            name: {int(i): (float(scale), int(zero)) for i, (scale, zero) in own.items()}
            for name, own in header.get("grids", {}).items()
        },
    )
