"""`Probe`: what an objective can measure on the starting model, to choose its learning rate."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from ..kernels.arrays import Array
from ..messages import Notifier
from .metrics.results import Evaluation


class Probe(Protocol):
    """The starting model of a run, with its training samples."""

    notifier: Notifier
    has_texts: bool

    def is_pretrained(self) -> bool:
        """Return whether the model's weights look trained."""

    def evaluate(self, count: int) -> Evaluation:
        """Return the metrics on this many random samples."""

    def iterate_outputs(self, count: int) -> Iterator[tuple[Sequence[Array], Array]]:
        """Yield the first objective's outputs and target, for each of this many random samples."""
