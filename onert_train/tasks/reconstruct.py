"""The job of giving the input back. Labels, if there are any, mark anomalies for the AUC."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..data.columns import ArrayColumn, Column, Notify
from ..data.given import Data
from ..data.inputs import ArrayFeed
from ..data.names import as_numbers, class_names
from ..data.source import Feed, Field, Pick, Source
from ..errors import DataError, SettingsError
from ..graph.ir import show
from ..kernels.arrays import Array, Shape
from ..kernels.special import logistic
from ..settings import Settings, TaskName
from ..state import ModelState
from .labels import mean_per_sample
from .metrics import Metric, MetricReview, Remark, Review
from .objective import Found, Job, Output, Situation, target_field
from .regress import Regression, loss_for, measures_of
from .scaling import FLAGS, look_at

_LABELS = Field("target", -1)
"""0 is normal, 1 an anomaly among normal samples, 2 one among anomalies alone, and -1 unknown."""

_NORMAL = ("normal", "good", "ok", "healthy", "nominal")


def errors_of(outputs: Array, inputs: Array) -> Array:
    return mean_per_sample(np.square(outputs.reshape(inputs.shape) - inputs))


class _Auc(Metric):
    """The chance that an anomaly has a larger error than a normal sample."""

    width, size, keeps_rows = 2, 0, True

    def __init__(self, reads_logits: bool) -> None:
        self._reads_logits = reads_logits

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        values = logistic(outputs[0]) if self._reads_logits else outputs[0]
        out[:, 0], out[:, 1] = errors_of(values, targets[0]), targets[1]

    def figures(self, sums: Array) -> Mapping[str, Any]:
        normal, anomalous = np.sort(sums[sums[:, 1] == 0, 0]), sums[sums[:, 1] == 1, 0]
        if not (len(normal) and len(anomalous)):
            return {}
        below = np.searchsorted(normal, anomalous) + np.searchsorted(normal, anomalous, "right")
        return {"metrics": {"auc": float(below.mean() / 2 / len(normal))}}


class _Largest(MetricReview):
    def remark(self, row: Array) -> Remark | None:
        label = "" if row[1] < 0 else "an anomaly" if row[1] else "normal"
        return Remark(label, f"an error of {row[0]:.4g}", float(row[0]))


def _anomalies(column: Column) -> Array | None:
    """1 for an anomaly and 0 for a normal sample, if the labels say that."""
    if math.prod(column.shape[1:]) != 1 or not column.has_values:
        return None
    if names := class_names(column):
        is_normal = np.array([name.casefold() in (*_NORMAL, "0") for name in names])
        return ~is_normal[as_numbers(column, names).whole()] if is_normal.any() else None
    labels = as_numbers(column, ()).whole()
    return labels if np.isin(labels, (0, 1)).all() else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Reconstruction(Regression):
    job: ClassVar[TaskName] = "reconstruct"

    source: Field  # The input.

    def feeds(
        self, columns: Mapping[int, Column], inputs: Mapping[Field, Feed]
    ) -> dict[Field, Feed]:
        samples, given = inputs[self.source], next(iter(columns.values()), None)
        marks = None if given is None else _anomalies(given)
        marks = (
            np.full(len(samples.column), -1) if marks is None else marks.ravel() * (1 + marks.all())
        )
        origin = (samples.column if given is None else given).origin
        labels = ArrayFeed(ArrayColumn(marks.astype(np.float32), origin), ())
        return {self.fields[0]: _Reshaped(samples, self.ports[0].sample_shape), _LABELS: labels}

    def share(self, targets: Sequence[Array]) -> Array:
        """An anomaly's error should be large, so it must not speak against the training."""
        return np.asarray(targets[1] != 1)

    def reviews(self) -> Sequence[Review]:
        return [_Largest(_Auc(bool(self.loss.squash)))]

    def learnable(self, source: Source, notify: Notify) -> Source:
        is_anomaly = source.feeds[_LABELS].read(Pick(source.rows)) > 0
        if is_anomaly.all():
            raise DataError("all training samples are labelled as anomalies; 0 marks a normal one")
        if count := np.count_nonzero(is_anomaly):
            notify(f"{count:,} training samples are labelled as anomalies, and are not learned.")
        return source.subset(~is_anomaly)

    def strata(self, source: Source) -> Array | None:
        marks = source.feeds[_LABELS].read(Pick(source.rows))
        return marks.astype(np.intp) if marks.min() == 0 < marks.max() else None


class _Reshaped(Feed):
    def __init__(self, feed: Feed, shape: Shape) -> None:
        self._feed, self.column, self.shape, self.dtype = feed, feed.column, shape, feed.dtype

    def fill(self, pick: Pick, out: Array) -> None:
        self._feed.fill(pick, out.reshape(len(out), *self._feed.shape))


def _claim(state: ModelState, data: Data, settings: Settings) -> Sequence[int]:
    if settings.task != "reconstruct":
        return ()
    outputs = state.outputs(settings.loss_at)
    state.require_runnable(outputs[:1])
    mirror = mirror_of_input(state, outputs)
    return [outputs[0] if mirror is None else mirror]


def mirror_of_input(state: ModelState, outputs: Sequence[int]) -> int | None:
    """The first of these that has as many numbers as the first input."""
    sizes = {index: math.prod(shape) for index, shape in state.survey.shapes.items()}
    return next((i for i in outputs if sizes.get(i) == sizes[state.graph.inputs[0]]), None)


def require_whole_samples(feed: Feed) -> None:
    if feed.part_counts is not None and feed.part_counts.max() > 1:
        raise DataError(
            f"{feed.column.locate(int(feed.part_counts.argmax()))} is longer than the input, and "
            "--task reconstruct has no error for that; cut the clips to its length"
        )


def _recognise(outputs: Sequence[Output], situation: Situation) -> Sequence[Found]:
    (output,), (source, samples) = outputs, next(iter(situation.inputs.items()))
    port, loss = output.port, loss_for(output)
    require_whole_samples(samples)
    if math.prod(samples.shape) != math.prod(port.sample_shape) or samples.dtype.kind != "f":
        raise SettingsError(
            f"--task reconstruct needs an output like the input {show(samples.shape)}, but "
            f"'{port.name}' is {show(port.sample_shape)}"
        )
    if output.ending.squash and isinstance(samples, ArrayFeed) and not situation.synthetic_samples:
        values = look_at(samples)
        if values.min() < -0.05 or values.max() > 1.05:
            raise DataError(
                f"'{port.name}' gives 0 to 1, but {samples.column.origin} goes in as "
                f"{values.min():.3g} to {values.max():.3g}; give {FLAGS}"
            )
    for column in situation.targets[:1]:
        if _anomalies(column) is None:
            situation.notify(
                f"The labels of {column.origin} are not used. For an AUC they must be 0 for normal "
                f"and 1 for an anomaly, or name a class '{_NORMAL[0]}' or '{_NORMAL[1]}'."
            )
    objective = Reconstruction(
        name=port.name,
        ports=[port],
        fields=[target_field(port), _LABELS],
        loss=loss,
        evaluation_metrics=[*measures_of(loss), _Auc(bool(loss.squash))],
        vectors=loss.labelling.classes,
        source=source,
    )
    return [(objective, objective.feeds(dict(enumerate(situation.targets)), situation.inputs))]


def _with_classes(state: ModelState, data: Data, settings: Settings, notify: Notify) -> ModelState:
    if settings.num_classes or settings.add_classes:
        raise SettingsError("--task reconstruct has no classes to replace or add")
    return state


JOB = Job(_claim, _recognise, _with_classes)
