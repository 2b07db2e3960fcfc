"""The loop over epochs and batches, as a generator of what happens in it."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..data.source import Augmentation, Source
from ..settings import Settings
from ..tasks.figures import Evaluation
from .cluster import get_cluster
from .guard import Guard
from .learner import Learner
from .progress import Progress
from .ranging import Ranging
from .results import StopRequested


class Stepped(NamedTuple):
    step: int  # Counted from 1 over the whole run.
    total: int
    loss: float


class EpochEnded(NamedTuple):
    """Whoever listens must close the epoch in the progress."""

    figures: Evaluation
    is_last: bool


def steps_per_epoch(source: Source, settings: Settings) -> int:
    return math.ceil(len(source) / settings.batch_size)


def epochs(
    learner: Learner,
    source: Source,
    settings: Settings,
    progress: Progress,
    should_stop: Callable[[], bool],
    guard: Guard | None = None,
    ranging: Ranging | None = None,
) -> Iterator[Stepped | EpochEnded]:
    """Goes on from `progress`. A request to stop is answered between two steps."""
    steps = steps_per_epoch(source, settings)
    size = settings.batch_size
    cluster = get_cluster(settings.distributed)
    total, recipe = steps * settings.epochs, learner.recipe
    while progress.epoch < settings.epochs and not progress.has_stalled(settings.early_stop):
        drawn = _for_epoch(source, settings, progress.epoch)
        while progress.step < steps:
            started, done = time.perf_counter(), progress.epoch * steps + progress.step
            rows, stops = drawn.rows[progress.step * size :][:size], cluster.any(should_stop())
            sums = (guard or learner).step(drawn, rows, recipe.rate_at(done, total))
            progress.add_step(sums, time.perf_counter() - started)
            if guard:
                guard.check_if_due(done + 1, total)
            if ranging:
                ranging.follow_if_due(done + 1, total)
            yield Stepped(done + 1, total, learner.loss(sums))
            if stops:
                raise StopRequested
        assert progress.sums is not None
        yield EpochEnded(learner.figures(progress.sums), progress.epoch + 1 == settings.epochs)


def _for_epoch(source: Source, settings: Settings, epoch: int) -> Source:
    rows, changes = source.rows, (settings.flip, settings.crop, bool(settings.augment))
    if settings.shuffle:
        rows = np.random.default_rng([settings.seed, 0, epoch]).permutation(rows)
    augmentation = Augmentation(settings.seed, epoch, *changes) if any(changes) else None
    return replace(source, rows=rows, augmentation=augmentation)
