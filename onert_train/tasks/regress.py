"""The job of matching numbers. It takes every output that no other job knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..data import synthetic
from ..data.columns import Column
from ..data.names import as_numbers
from ..data.source import Feed, Field, Pick, Source
from ..data.targets import Classes, last_axis, target_feed
from ..errors import SettingsError
from ..kernels.arrays import Array
from ..settings import TaskName
from .endings import probabilities
from .labels import Labelling, mean_per_sample
from .losses import LOSSES, BuiltInLoss, squash_of
from .metrics import Metric, Remark, Review
from .objective import Found, Objective, Output, Situation, target_field


class Errors(Metric):
    """In the targets' own units."""

    width = size = 3

    def __init__(self, ignored: int | None) -> None:
        self._ignored = np.nan if ignored is None else ignored

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        counted = targets[0] != self._ignored
        errors = (outputs[0].reshape(targets[0].shape) - targets[0]) * counted
        out.T[:] = [mean_per_sample(values) for values in (abs(errors), errors**2, counted)]

    def figures(self, sums: Array) -> Mapping[str, Any]:
        absolute, square = (sums[:2] / (sums[2] or 1)).tolist()
        return {"metrics": {"mae": absolute, "rmse": square**0.5}}


class _FurthestOff(Review):
    """It measures the target and the output of the element with the largest error."""

    width = 2

    def __init__(self, loss: BuiltInLoss) -> None:
        self._loss = loss

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        labelling, squash = self._loss.labelling, self._loss.squash
        t, y = (labelling.classes.view(array) for array in (targets[0], outputs[0]))
        y = probabilities(y, squash, axis=2) if squash else y
        y = y if (counted := labelling.counted(t)) is None else np.where(counted, y, t)
        t, y = t.reshape(len(out), -1), y.reshape(len(out), -1)
        worst = np.arange(len(out)), abs(y - t).argmax(axis=1)
        out[:, 0], out[:, 1] = t[worst], y[worst]

    def remark(self, row: Array) -> Remark | None:
        return Remark(f"{row[0]:.5g}", f"{row[1]:.5g}") if row[0] != row[1] else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Regression(Objective):
    job: ClassVar[TaskName] = "regress"

    loss: BuiltInLoss
    vectors: Classes

    def feed(self, field: Field, column: Column) -> Feed:
        return target_feed(as_numbers(column, ()), self.ports[0], self.vectors)

    def reviews(self) -> Sequence[Review]:
        return [_FurthestOff(self.loss)]

    def baseline(self, source: Source) -> float | None:
        if self.loss.is_selective or self.loss.squash:
            return None
        targets = source.feeds[self.fields[0]].read(Pick(source.rows))
        means = np.broadcast_to(targets.mean(axis=0), targets.shape)
        return float(self.loss.compute([means], [targets], [np.empty_like(targets)]).mean())


def recognise(outputs: Sequence[Output], situation: Situation) -> Sequence[Found]:
    return [_regression(output, situation) for output in outputs]


def loss_for(output: Output, ignored: int | None = None) -> BuiltInLoss:
    name = output.loss if isinstance(output.loss, str) else "mse"
    squash = squash_of(name, output.ending.squash or "logistic")
    ignored = None if LOSSES[name].needs_classes else ignored
    return BuiltInLoss(name, Labelling(last_axis(output.port.step_shape), False, ignored), squash)


def measures_of(loss: BuiltInLoss) -> list[Metric]:
    """A distance in units says nothing of logits, or where only a vector's direction counts."""
    return [] if loss.squash or loss.definition.needs_classes else [Errors(loss.labelling.ignored)]


def _regression(output: Output, situation: Situation) -> Found:
    port, field, column = output.port, target_field(output.port), output.targets
    vectors, loss = last_axis(port.step_shape), loss_for(output, situation.settings.ignore_label)
    if loss.definition.needs_classes and vectors.size == 1:
        raise SettingsError(
            f"the loss {loss.name} compares vectors, but '{port.name}' has single numbers"
        )
    if column is None:
        column = synthetic.random_values(
            port, situation.synthetic_samples, situation.settings.seed, False
        )
    objective = Regression(
        name=port.name,
        ports=[port],
        fields=[field],
        loss=loss,
        evaluation_metrics=measures_of(loss),
        vectors=vectors,
    )
    return objective, {field: objective.feed(field, column)}
