"""What a job is asked, and what it answers with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import numpy as np

from ..data.columns import Column, Notify
from ..data.given import Data
from ..data.ports import Port
from ..data.source import Feed, Field, Source
from ..errors import DataError
from ..kernels.arrays import Array
from ..settings import LossChoice, Settings, TaskName
from ..state import ModelState
from .decisions import Decided
from .endings import Ending
from .losses import Loss
from .metrics import Losses, Metric, Review


class Output(NamedTuple):
    """All that is known of one output."""

    port: Port
    ending: Ending
    targets: Column | None  # None in a smoke run.
    loss: LossChoice | None  # The user's choice.
    labels: Sequence[str]  # The model's own names for its classes.
    decided: Decided | None = None  # Then the port and the ending are those of the scores.


class Situation(NamedTuple):
    settings: Settings
    notify: Notify
    synthetic_samples: int  # Above 0 in a smoke run, where a job draws its targets.
    further_targets: Mapping[int, Column]  # Those that belong to no output, by negative numbers.
    labels: Sequence[str]  # The user's names, for whichever output has that many classes.
    state: ModelState
    inputs: Mapping[Field, Feed]
    targets: Sequence[Column]  # All that the data has, in its order.


class Habit(NamedTuple):
    """How a job trains where the user has not said."""

    samples: int = 0  # It sees about so many, in as many epochs as that takes.
    batch_size: int | None = None
    augments: bool = False
    worth: int = 1  # A sample teaches as much as so many with a single label.


@dataclass(frozen=True, eq=False, kw_only=True)
class Objective:
    """One term of the total loss. A job subclasses it to say how its targets are read."""

    job: ClassVar[TaskName | None] = None
    habit: ClassVar[Habit] = Habit()

    name: str
    ports: Sequence[Port]  # The outputs that it reads.
    fields: Sequence[Field]  # Its targets.
    loss: Loss
    weight: float = 1.0
    metrics: Sequence[Metric] = ()  # Measured in every step.
    evaluation_metrics: Sequence[Metric] = ()  # And these in every evaluation.
    class_names: Sequence[str] = field(default_factory=tuple)

    colours: Sequence[int] = ()  # Of each class in the masks, or -1.
    heads: Sequence[int] = ()  # The operators that are its last layer, if those are several.
    fixed: Sequence[int] = ()  # The operators whose constants must not train.
    decisions: Mapping[int, Sequence[int]] = field(default_factory=dict)  # Their scores' tensors.

    def feed(self, field: Field, column: Column) -> Feed:
        """Checks a column of targets, and fits it to the loss."""
        raise NotImplementedError

    def feeds(
        self, columns: Mapping[int, Column], inputs: Mapping[Field, Feed]
    ) -> dict[Field, Feed]:
        """For all its fields, from further data."""
        if any(field.tensor not in columns for field in self.fields):
            raise DataError(f"there is no target for the output '{self.name}'")
        return {field: self.feed(field, columns[field.tensor]) for field in self.fields}

    def share(self, targets: Sequence[Array]) -> Array | int:
        """0 for held-out samples that are only there for a metric, and else 1."""
        return 1

    def mean_of(self, parts: Array, counts: Array) -> Array:
        """What the loss reads of samples that ran in so many parts each."""
        return means(parts, counts)

    def reviews(self) -> Sequence[Review]:
        """What finds its mistakes."""
        return [Losses()]

    def learnable(self, source: Source, notify: Notify) -> Source:
        """The samples that it should train on."""
        return source

    def report(self, top_k: int) -> Sequence[Metric]:
        """What a full evaluation measures beyond `metrics`."""
        return ()

    def for_training(self, source: Source, settings: Settings) -> Self:
        """With what only training uses, so that validation losses stay comparable."""
        return self

    def baseline(self, source: Source) -> float | None:
        """The loss of always giving the same answer, where no accuracy shows that."""
        return None

    def strata(self, source: Source) -> Array | None:
        """Each row's class, if a split should give every class its share."""
        return None

    @property
    def class_count(self) -> int:
        return len(self.class_names)

    def learned_names(self) -> Mapping[int, Sequence[str]]:
        """By output, the class names that the trained model should have."""
        return {}


Found = tuple[Objective, Mapping[Field, Feed]]
Recognise = Callable[[Sequence[Output], Situation], Sequence[Found]]
"""Is offered the outputs that no earlier job has taken, and answers for those that it knows."""


class Job(NamedTuple):
    """One that takes the whole model, where the data or the user asks for it."""

    claim: Callable[[ModelState, Data, Settings], Sequence[int]]
    """The tensors where its loss attaches; none if this is not its job."""
    recognise: Recognise
    with_classes: Callable[[ModelState, Data, Settings, Notify], ModelState]
    """The model with a head for the data's classes, if the settings ask for that."""


def means(parts: Array, counts: Array) -> Array:
    """Of so many consecutive rows each."""
    totals = np.add.reduceat(parts, np.cumsum(counts) - counts)
    return np.asarray(totals / counts.reshape(-1, *[1] * (parts.ndim - 1)), parts.dtype)


def target_field(port: Port) -> Field:
    return Field("target", port.index)
