"""What a model keeps and gets right at each score threshold, and the threshold to recommend."""

from dataclasses import dataclass

import numpy as np

from ...kernels.arrays import Array

THRESHOLDS = np.array([*(step / 20 for step in range(20)), 0.98, 0.99])


@dataclass(frozen=True, kw_only=True)
class ThresholdMetrics:
    """The results if only predictions with at least this score are kept.

    A prediction is a classifier's best class, one label of a multi-label model, or a box.
    """

    min_score: float
    kept: int  # The number of predictions that reach the score.
    precision: float  # The share of those that is right.
    recall: float  # The share of all true classes, labels or objects that they find.
    f1: float
    unknown_rejected: float | None = None  # The share of the unknown samples below the score.


def count_reaching(scores: Array) -> Array:
    """Return how many of the scores reach each of `THRESHOLDS`."""
    ordered = np.sort(scores.astype(np.float32), axis=None)
    return np.asarray(len(ordered) - np.searchsorted(ordered, THRESHOLDS.astype(np.float32)))


def make_threshold_fields(
    kept: Array, correct: Array, num_true: float, unknown_kept: Array | None = None
) -> dict[str, object]:
    """Return the fields of `OutputMetrics` for these counts at each of `THRESHOLDS`.

    The recommended threshold has the highest F1. If several do, it is the middle one.
    """
    f1 = 2 * correct / np.maximum(kept + num_true, 1)
    rows = []
    for index, threshold in enumerate(THRESHOLDS.tolist()):
        unknown_rejected = None
        if unknown_kept is not None and unknown_kept[0]:
            unknown_rejected = float(1 - unknown_kept[index] / unknown_kept[0])
        rows.append(
            ThresholdMetrics(
                min_score=threshold,
                kept=int(kept[index]),
                precision=float(correct[index] / max(kept[index], 1)),
                recall=float(correct[index] / max(num_true, 1)),
                f1=float(f1[index]),
                unknown_rejected=unknown_rejected,
            )
        )
    best = np.flatnonzero(f1 == f1.max())
    recommended = rows[best[(len(best) - 1) // 2]].min_score if f1.any() else None
    return {"thresholds": rows, "recommended_min_score": recommended}
