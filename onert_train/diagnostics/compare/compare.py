"""`compare`: evaluates two models on the same samples, and judges the difference.

The confidence intervals are from a paired bootstrap: both models are scored on the same resamples.
Efron 1979, "Bootstrap Methods: Another Look at the Jackknife".
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...errors import DataError, Error
from ...random_streams import Stream
from ...settings import DEFAULT_MAX_DROP, require_number
from ...state import ModelState
from ...tasks.base import TaskContext
from ...tasks.metrics.class_scores import SUPPORT
from ...tasks.metrics.definitions import ACCURACY, find_main_score
from ...tasks.metrics.results import Evaluation, Mistake, OutputMetrics
from ...training.results import Observer
from ...transforms.export import serialize_with_bundle
from .results import LOSS, ChangedSample, Comparison, MetricChange, is_score
from .sample_results import MetricKey, SampleResults, pair_values

# Large datasets get fewer resamples, so that about this many values are read in all.
_RESAMPLES = (200, 1000)
_BOOTSTRAP_VALUES = 2e8
_INTERVAL = (2.5, 97.5)  # In percentiles.
_ROUNDING = 1e-6  # In points. A drop of exactly `max_drop` passes.


def compare(
    old: TaskContext, new: TaskContext, observer: Observer, max_drop: float = DEFAULT_MAX_DROP
) -> Comparison:
    """Compare the models of two contexts, which have the same data."""
    require_number("max_drop", max_drop, lambda value: value >= 0, "0 or more")
    old_results = _run(old, observer)
    new_results = _run(replace(new, index_names=_list_class_names(old)), observer)
    count = len(new_results.sampler)
    if not np.array_equal(old_results.sampler.rows, new_results.sampler.rows):
        raise DataError(
            "the models split the data into different samples, such as images and crops, so they "
            "cannot be paired"
        )
    old_evaluation = old_results.evaluate(np.arange(count))
    new_evaluation = new_results.evaluate(np.arange(count))
    main_keys = _find_main_keys(new_evaluation)
    if main_keys != _find_main_keys(old_evaluation):
        raise DataError("the models have different tasks or outputs, so they have no common metric")

    old_values, new_values = pair_values(old_evaluation, new_evaluation)
    keys = main_keys + [key for key in new_values if key in old_values and key not in main_keys]
    if set(_list_class_names(old)) != set(_list_class_names(new)):
        # A loss leaves out the classes that its model lacks, so the two cover different samples.
        keys = [key for key in keys if key.metric != LOSS or key in main_keys]
    intervals = _bootstrap(old_results, new_results, keys, observer)
    supports = _count_class_samples(old_evaluation) | _count_class_samples(new_evaluation)
    changes = []
    for key in keys:
        change = _measure_change(key.metric, old_values[key], new_values[key])
        drop = -change if is_score(key.metric) else change
        is_gated = key in main_keys or key.class_name is not None
        changes.append(
            MetricChange(
                metric=key.metric,
                output=new_evaluation.outputs[key.output].name,
                class_name=key.class_name,
                samples=supports.get((key.output, key.class_name)),
                old=old_values[key],
                new=new_values[key],
                change=change,
                interval=intervals.get(key, (change, change)),
                is_gated=is_gated,
                has_failed=is_gated and drop > max_drop + _ROUNDING,
            )
        )
    old_mistakes = _index_mistakes(old_results, old_evaluation)
    new_mistakes = _index_mistakes(new_results, new_evaluation)
    for row, output in old_mistakes.keys() & new_mistakes.keys():
        if main_keys[output].metric == ACCURACY:  # One wrong class is as bad as another.
            del old_mistakes[row, output], new_mistakes[row, output]
    return Comparison(
        samples=count,
        old_size=_measure_size(old.state),
        new_size=_measure_size(new.state),
        max_drop=max_drop,
        metrics=[change for change in changes if change.class_name is None],
        classes=[change for change in changes if change.class_name is not None],
        changed=_list_changed_samples(old_mistakes, new_mistakes),
    )


def _list_class_names(context: TaskContext) -> Sequence[str]:
    return context.class_names or context.state.labels(context.state.graph.outputs[0])


def _run(context: TaskContext, observer: Observer) -> SampleResults:
    """Run a model on the data's held-out split or, without one, on all of it."""
    dataset = context.dataset
    for name, split in ("test", dataset.open_test_split()), ("validation", dataset.validation):
        if split and not split.no_targets_reason:
            context.notifier.info(f"The models are compared on the data's {name} split.")
            context = replace(context, dataset=split.with_options_of(dataset))
            break
    try:
        return SampleResults(context, observer)
    except Error as error:
        if context.state.name in str(error):
            raise
        raise type(error)(f"with {context.state.name}: {error}") from None


def _find_main_keys(evaluation: Evaluation) -> list[MetricKey]:
    return [MetricKey(i, _find_main_metric(output)) for i, output in enumerate(evaluation.outputs)]


def _find_main_metric(output: OutputMetrics) -> str:
    """Return the key of an output's main score or, without one, of its first error or its loss."""
    if score := find_main_score(output.accuracy, output.metrics):
        return score.definition.key
    return next(iter(output.metrics or ()), LOSS)


def _measure_change(metric: str, old: float, new: float) -> float:
    """Return a score's change in points, or an error's in percent."""
    if is_score(metric):
        return 100 * (new - old)
    return 100 * (new - old) / max(abs(old), float(np.finfo(np.float32).tiny))


def _bootstrap(
    old: SampleResults, new: SampleResults, keys: Sequence[MetricKey], observer: Observer
) -> dict[MetricKey, tuple[float, float]]:
    """Return the confidence interval of each value's change."""
    rng = np.random.default_rng([0, Stream.BOOTSTRAP])
    count = len(new.sampler)
    resamples = int(np.clip(_BOOTSTRAP_VALUES / new.value_count, *_RESAMPLES))
    changes: dict[MetricKey, list[float]] = {key: [] for key in keys}
    for done in range(1, resamples + 1):
        positions = rng.integers(count, size=count)
        old_values, new_values = pair_values(old.evaluate(positions), new.evaluate(positions))
        for key in old_values.keys() & new_values.keys() & changes.keys():
            changes[key].append(_measure_change(key.metric, old_values[key], new_values[key]))
        observer.on_progress("Resampling", done, resamples)
    return {key: tuple(np.percentile(v, _INTERVAL).tolist()) for key, v in changes.items() if v}


def _count_class_samples(evaluation: Evaluation) -> dict[tuple[int, str | None], int]:
    return {
        (position, output.get_class_name(index)): int(support)
        for position, output in enumerate(evaluation.outputs)
        for index, by_metric in output.group_by_class().items()
        if (support := by_metric.get(SUPPORT))
    }


def _measure_size(state: ModelState) -> int:
    return sum(map(len, serialize_with_bundle(state)))


_Mistakes = dict[tuple[int, int], Mistake]
"""Mistakes by their sample's row and their output's position."""


def _index_mistakes(results: SampleResults, evaluation: Evaluation) -> _Mistakes:
    positions = {output.name: position for position, output in enumerate(evaluation.outputs)}
    return {(m.row, positions[m.output]): m for m in results.list_mistakes()}


def _list_changed_samples(old: _Mistakes, new: _Mistakes) -> list[ChangedSample]:
    """Return the samples whose result differs: the worse ones first, then the better ones."""
    ranked = sorted(_iterate_changes(old, new), key=lambda pair: (pair[1].is_worse, pair[0]))
    return [sample for _, sample in reversed(ranked)]


def _iterate_changes(old: _Mistakes, new: _Mistakes) -> Iterator[tuple[float, ChangedSample]]:
    """Yield each changed sample after the size of its change."""
    for key, mistake in {**old, **new}.items():
        before, after = old.get(key), new.get(key)
        if _describe(before) == _describe(after):
            continue
        if before and after:
            growth = (after.severity - before.severity) or (after.loss - before.loss)
        else:
            growth = mistake.severity + mistake.loss
        sample = ChangedSample(
            sample=mistake.sample,
            text=mistake.text,
            output=mistake.output,
            expected=mistake.expected,
            old=_describe(before),
            new=_describe(after),
            is_worse=growth > 0 if before and after else after is not None,
        )
        yield abs(growth), sample


def _describe(mistake: Mistake | None) -> str | None:
    if mistake is None:
        return None
    return mistake.found or f"a loss of {mistake.loss:.4g}"
