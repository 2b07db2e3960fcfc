"""The results of `audit`, as the public API returns them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...data.columns import Column

Problem = Literal["duplicate", "leak", "label"]


class SampleSource(NamedTuple):
    """Where a sample can be read again, to draw it."""

    column: Column
    row: int

    def locate(self) -> str:
        return self.column.locate(self.row)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A sample that deserves a look."""

    sample: str  # Its file, or its location within a file or an array.
    problem: Problem  # A leak is a duplicate in another split.
    other: str  # The sample that it duplicates, or the class that it seems to have.
    score: float  # How sure the finding is, from 0 to 1.
    label: str | None = None  # The class that the data gives it.
    text: str | None = None  # The sample itself, if it is a text.
    # For the package itself: the sample, and any that it duplicates.
    sources: Sequence[SampleSource] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Audit:
    """The result of `audit`."""

    samples: Mapping[str, int]  # By split.
    class_counts: Mapping[str, Mapping[str, int]]  # By split, and then by class.
    findings: Sequence[Finding]  # The highest score first.
