"""A few training samples, on which a run tries its weights without training them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..data.inputs import ArrayFeed
from ..data.source import Feed, Field, Source
from ..data.spill import Store
from ..machine import MB
from ..settings import Settings
from ..tasks.task import Task
from .learner import Learner, Line

_FEWEST, _MOST, _BATCH = 24, 64, (5, 32)
_OVERCONFIDENT = 1.5
_SHARE_OF_THE_RUN = 1 / 32
_MOST_TRIES, _LONGEST_JUMP, _CLOSE_ENOUGH = 6, 10, 1.4


class Probe:
    """It keeps its samples as the model gets them, so none is decoded or drawn a second time."""

    def __init__(self, task: Task, source: Source, settings: Settings) -> None:
        share = round(len(source) * settings.epochs * _SHARE_OF_THE_RUN)
        drawn = source.drawn(_MOST, settings.seed).subset(slice(max(share, _FEWEST)))
        weights = None if drawn.sample_weights is None else drawn.weights(drawn.rows)
        targets = [field for field in drawn.feeds if field.role == "target"]
        others = _copies(drawn.at(np.roll(drawn.rows, 1)), targets)
        feeds = _copies(drawn, drawn.feeds) | {_mixed_up(f): feed for f, feed in others.items()}
        self._task, self._samples = task, Source(feeds, np.arange(len(drawn)), weights)
        self.batch = self._samples.subset(slice(np.clip(share, *_BATCH)))
        twins = [replace(o, fields=list(map(_mixed_up, o.fields))) for o in task.objectives]
        self._both = replace(task, objectives=[*task.objectives, *twins]).scoring()

    @cached_property
    def _loss_of_zeros(self) -> float:
        return self._task.loss_of_zeros(self.batch)

    def _losses(self, learner: Learner, source: Source) -> tuple[float, float]:
        """With the right targets, and with each sample judged by another's."""
        terms = self._both.weighted_losses(learner.sums_by(self._both, source))
        return sum(terms[: len(terms) // 2]), sum(terms[len(terms) // 2 :])

    def loss_of_guessing(self, learner: Learner) -> float:
        """On the batch: of outputs that say nothing, or of the model's own on the wrong samples."""
        return min(self._loss_of_zeros, self._losses(learner, self.batch)[1])

    def knowledge(self, learner: Learner) -> float:
        """From 0, if the outputs have nothing to do with the targets, to 1 if they match them."""
        loss, by_chance = self._losses(learner, self._samples)
        if loss == by_chance and self._has_one_target():  # Then there is only much to lose.
            return 1.0
        return 1 - loss / by_chance if 0 <= loss < by_chance < math.inf else 0.0

    def _has_one_target(self) -> bool:
        feeds = (feed for field, feed in self._samples.feeds.items() if field.role == "target")
        first = np.zeros(1, np.intp)
        return all(
            (chunk == feed.column.read(first)).all()
            for feed in feeds
            for _, chunk in feed.column.chunks()
        )

    def turning_rate(self, learner: Learner, enough: float = math.inf) -> float | None:
        """The rate at which one update overshoots so far that it gains nothing, up to `enough`."""
        with learner.first_update(self.batch) as line:
            if not 0 < line.slope < math.inf:
                return None
            if self._is_overconfident(line.start):  # Any step that wrecks the model would gain.
                enough = min(enough, 2 * line.start / line.slope)
            return _turning_point(line, enough)

    def is_overconfident(self, learner: Learner) -> bool:
        return self._is_overconfident(learner.loss_on(self.batch))

    def _is_overconfident(self, loss: float) -> bool:
        """Whether it is so sure of wrong answers that saying nothing would be clearly better."""
        return loss > _OVERCONFIDENT * self._loss_of_zeros


def _mixed_up(field: Field) -> Field:
    return Field("other's target", field.tensor)


def _copies(source: Source, fields: Iterable[Field]) -> dict[Field, Feed]:
    feeds = {field: source.feeds[field] for field in fields}
    stores = {
        field: Store((len(source), *feed.shape), feed.dtype, most_in_memory=MB)
        for field, feed in feeds.items()
    }
    for position, row in enumerate(source.rows.reshape(-1, 1)):
        pick = source.pick(row)
        for field, feed in feeds.items():
            stores[field].write(position, feed.read(pick))
    return {f: ArrayFeed(stores[f].column, feed.shape, feed.dtype) for f, feed in feeds.items()}


def _turning_point(line: Line, enough: float) -> float:
    """Fits a parabola through the start and the latest try, within the tries' bracket."""
    gaining, losing = 0.0, math.inf
    rate = min(enough, 2 * abs(line.start) / line.slope or 1e-3)
    for _ in range(_MOST_TRIES):
        rise = line.loss_at(rate) - line.start
        gaining, losing = (rate, losing) if rise < 0 else (gaining, rate)
        bend = rise + line.slope * rate
        estimate = line.slope * rate**2 / bend if bend > 0 else math.inf
        estimate = min(max(estimate, rate / _LONGEST_JUMP), rate * _LONGEST_JUMP, enough)
        if gaining and losing < math.inf and not 1.1 * gaining < estimate < losing / 1.1:
            estimate = math.sqrt(gaining * losing)
        if 1 / _CLOSE_ENOUGH < estimate / rate < _CLOSE_ENOUGH:
            return estimate
        rate = estimate
    return rate
