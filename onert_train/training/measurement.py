"""Runs forward passes over samples, and sums their losses and metrics.

A `Scoring` appends the losses and metrics to the compiled model, and keeps their running totals in
one flat array, the `sums`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..data.sampler import Sampler
from ..errors import DivergedError
from ..kernels.arrays import Array
from ..runtime.executable import Executable
from ..tasks.metrics.results import Evaluation
from ..tasks.scoring.scoring import LossInputsTail, Scoring
from .distributed import Cluster

ProgressReport = Callable[[int, int], None]
"""Is called with the number of samples done, and their total."""


def iterate_rows(
    executable: Executable, scoring: Scoring, sampler: Sampler
) -> Iterator[tuple[Array, Sequence[Array]]]:
    """Yield each batch's dataset rows, and for each objective the losses and metrics by sample."""
    for batch in executable.iterate_batches(sampler, sampler.rows):
        if sampler.part_counts is None:
            # For each loss, the factor on each sample's gradient. No gradient is needed here.
            no_gradient = [np.zeros(len(batch.rows))] * len(scoring.loss_weights)
            yield batch.rows, executable.run(sampler, batch, scoring, no_gradient)
        else:  # Long recordings run window by window, and are then scored as a whole.
            tail = LossInputsTail(scoring)
            windows = executable.run_in_parts(sampler.with_rows(batch.rows), tail)
            counts = sampler.part_counts[batch.rows]
            yield batch.rows, scoring.score_windows(windows, counts, sampler, batch)


def sum_scores(
    executable: Executable,
    scoring: Scoring,
    sampler: Sampler,
    cluster: Cluster,
    report_progress: ProgressReport | None = None,
) -> Array:
    """Return the scoring's sums over all samples. Each rank runs its share of them."""
    positions = cluster.take_share(np.arange(len(sampler)))
    sums = scoring.make_sums(len(sampler))
    done = 0
    with executable.limit_threads():
        for rows, results in iterate_rows(executable, scoring, sampler.subset(positions)):
            batch_positions = positions[done : done + len(rows)]
            scoring.accumulate(sums, results, sampler.get_weights(rows), batch_positions)
            done += len(rows)
            if report_progress:
                report_progress(done, len(positions))
    cluster.all_reduce(sums)
    return sums


def measure(
    executable: Executable,
    scoring: Scoring,
    sampler: Sampler,
    cluster: Cluster,
    report_progress: ProgressReport | None = None,
    list_mistakes: bool = False,
) -> Evaluation:
    """Return the loss and metrics of the samples. A loss that is not finite is an error."""
    sums = sum_scores(executable, scoring, sampler, cluster, report_progress)
    if not np.isfinite(sums).all():
        # Rerun the samples one by one, without a backward pass, to find the operator.
        location = executable.locate_non_finite(
            sampler, scoring, [0] * len(scoring.loss_weights), False
        )
        raise DivergedError(f"the loss is not finite, {location or 'in its sum'}")
    evaluation = scoring.make_evaluation(sums, len(sampler))
    if list_mistakes:
        return replace(evaluation, mistakes=scoring.list_mistakes(sums, sampler))
    return evaluation
