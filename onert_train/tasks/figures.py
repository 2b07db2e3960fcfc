"""What an evaluation gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..kernels.arrays import Array

TITLES = {
    "ap50": "AP50",
    "map": "mAP",
    "mean_iou": "mean IoU",
    "iou": "IoU",
    "auc": "AUC",
    "agreement": "agreement",
    "perplexity": "perplexity",
    "mae": "mean absolute error",
    "rmse": "RMS error",
}
"""Of the jobs' own metrics, by their keys."""

SHARES = ("ap50", "map", "mean_iou", "iou", "auc", "agreement")
"""Those that go from 0 to 1, where more is better."""


@dataclass(frozen=True, kw_only=True)
class OutputFigures:
    name: str
    loss_name: str
    loss: float  # Before its weight.
    accuracy: float | None = None
    top_k: int | None = None
    top_k_accuracy: float | None = None
    confusion: Array | None = None  # Counts by true class (rows) and predicted class.
    class_names: Sequence[str] = ()
    metrics: Mapping[str, float] | None = field(default=None, hash=False)
    # For each class, with None where it does not occur.
    class_metrics: Mapping[str, Sequence[float | None]] | None = field(default=None, hash=False)


@dataclass(frozen=True, kw_only=True)
class Mistake:
    row: int
    sample: str  # Its file, or where its data has it.
    output: str
    loss: float
    expected: str
    found: str
    text: str | None = None  # If the sample is one.


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """`loss` is the outputs' weighted sum; `accuracy` the mean over those that have one."""

    samples: int
    loss: float
    accuracy: float | None
    outputs: Sequence[OutputFigures]
    mistakes: Sequence[Mistake] | None = None  # The worst first, if they were asked for.

    @property
    def losses(self) -> dict[str, float] | None:
        """By output, if there are several."""
        return {output.name: output.loss for output in self.outputs} if self.outputs[1:] else None

    @property
    def metrics(self) -> Mapping[str, float] | None:
        """The job's own, such as `ap50` or `mean_iou`, if there is one output."""
        return None if self.outputs[1:] else self.outputs[0].metrics


def headline(
    accuracy: float | None, metrics: Mapping[str, float] | None
) -> tuple[str, float] | None:
    """The title and value of the one figure that says best how good a model is."""
    for key in (key for key in SHARES if metrics and key in metrics):
        return TITLES[key], (metrics or {})[key]
    return None if accuracy is None else ("accuracy", accuracy)
