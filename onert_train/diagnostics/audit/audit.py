"""`audit`: describes a dataset's samples with a model, and lists those that deserve a look."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...data.dataset import Dataset
from ...data.image.boxes import BoxColumn
from ...data.labels import ClassIndex
from ...data.sampler import Sampler
from ...errors import ModelError
from ...kernels.arrays import Array
from ...random_streams import Stream
from ...tasks.base import TaskContext
from ...training.results import Observer
from .alignment import to_unit_length
from .classes import SampleClasses, read_classes
from .duplicates import MAX_INEXACT_SCORE, find_duplicates
from .features import Descriptors, describe_samples
from .labels import find_wrong_labels
from .results import Audit, Finding, Problem, SampleSource

_MIN_LABELLED_SAMPLES = 10
_MAX_LABEL_CELLS = 50_000_000  # Samples times classes.


def audit(context: TaskContext, observer: Observer) -> Audit:
    """Return the class counts and the findings of all of the dataset's splits."""
    if context.model.is_language_model:
        raise ModelError(
            f"{context.state.name} is a language model; audit labelled texts with an encoder, "
            "such as the one from `onert-train new minilm`"
        )
    splits = _list_splits(context.dataset)
    context.dataset.report_left_out(context.notifier, with_test_split=False)
    report_progress = partial(observer.on_progress, "Computing features")
    descriptors, samplers = describe_samples(context, list(splits.values()), report_progress)
    samples = _Samples(samplers)
    classes = _read_all_classes(context, list(splits.values()), samples)
    samples.add_classes(classes)
    rng = np.random.default_rng([context.settings.seed, Stream.AUDIT])
    descriptors = _normalize(descriptors)

    findings = []
    for index, original, score in find_duplicates(descriptors, samples.splits, rng):
        is_leak = samples.splits[index] != samples.splits[original]
        other = samples.get_source(original)
        problem: Problem = "leak" if is_leak else "duplicate"
        finding = samples.make_finding(index, problem, other, score)
        if finding.text and finding.text != other.column.texts[other.row]:
            finding = replace(finding, score=min(score, MAX_INEXACT_SCORE))
        findings.append(finding)
    if not isinstance(context.dataset.first_target, BoxColumn):
        has_labels = np.array([not split.no_targets_reason for split in splits.values()])
        rows = np.flatnonzero(has_labels[samples.splits])
        for index, other_classes, score in _check_labels(context, descriptors, classes, rows, rng):
            findings.append(samples.make_finding(index, "label", other_classes, score))
    return Audit(
        samples=dict(zip(splits, map(len, samplers), strict=True)),
        class_counts=_count_classes(classes, list(splits), samples.splits),
        findings=sorted(findings, key=lambda finding: -finding.score),
    )


def _check_labels(
    context: TaskContext,
    descriptors: Descriptors,
    classes: SampleClasses,
    rows: Array,
    rng: np.random.Generator,
) -> Iterator[tuple[int, str, float]]:
    """Yield each labelled row that seems to have other classes, with those and a score."""
    names, codes = np.unique(classes.names, return_inverse=True)
    if len(names) < 2 or len(rows) < _MIN_LABELLED_SAMPLES:
        context.notifier.info(
            f"The labels are not checked: that needs {_MIN_LABELLED_SAMPLES} samples with classes."
        )
        return
    if len(rows) * len(names) > _MAX_LABEL_CELLS:
        context.notifier.warn(
            f"the labels are not checked, since {len(rows):,} samples times {len(names):,} classes "
            f"is over {_MAX_LABEL_CELLS:,}. Audit a part of the classes at a time."
        )
        return
    labels = np.zeros((len(rows), len(names)), bool)
    labels[np.searchsorted(rows, classes.rows), codes] = True
    features = descriptors.features
    if descriptors.kind == "numbers":
        # A model for arrays may be untrained, so their own values count as much as its features.
        parts = features, descriptors.fingerprints
        features = np.hstack([part / (np.sqrt(part.var(axis=0).sum()) or 1) for part in parts])
    if len(rows) < len(features):
        features = features[rows]
    is_multi_label = bool((labels.sum(axis=1) != 1).any())
    for position, found, score in find_wrong_labels(features, labels, is_multi_label, rng):
        yield int(rows[position]), ", ".join(names[found].tolist()) or "nothing", score


def _list_splits(dataset: Dataset) -> dict[str, Dataset]:
    splits = {"train": dataset, "validation": dataset.validation, "test": dataset.open_test_split()}
    found = {name: split.with_options_of(dataset) for name, split in splits.items() if split}
    return found if len(found) > 1 else {"all": dataset}


class _Samples:
    """The samples of all splits, under one index."""

    def __init__(self, samplers: Sequence[Sampler]) -> None:
        counts = list(map(len, samplers))
        self.splits = np.repeat(np.arange(len(samplers)), counts)
        self.starts = np.cumsum(counts) - counts
        self._samplers = samplers
        self._classes: dict[int, set[str]] = {}

    def add_classes(self, classes: SampleClasses) -> None:
        for index, name in zip(classes.rows.tolist(), classes.names.tolist(), strict=True):
            self._classes.setdefault(index, set()).add(name)

    def get_source(self, index: int) -> SampleSource:
        split = self.splits[index]
        columns = [feed.column for feed in self._samplers[split].inputs if not feed.is_constant]
        column = next((column for column in columns if column.texts), columns[0])
        return SampleSource(column, int(index - self.starts[split]))

    def make_finding(
        self, index: int, problem: Problem, other: SampleSource | str, score: float
    ) -> Finding:
        """`other` is the sample that this one duplicates, or the classes that it seems to have."""
        source = self.get_source(index)
        return Finding(
            sample=source.locate(),
            problem=problem,
            other=other if isinstance(other, str) else other.locate(),
            score=score,
            label=", ".join(sorted(self._classes.get(index, ()))) or None,
            text=source.column.texts[source.row] if source.column.texts else None,
            sources=[source] if isinstance(other, str) else [source, other],
        )


def _read_all_classes(
    context: TaskContext, splits: Sequence[Dataset], samples: _Samples
) -> SampleClasses:
    """Return the classes of all splits, with those of later splits spelled as in the first."""
    rows = [np.zeros(0, int)]
    names = [np.zeros(0, str)]
    for split, start in zip(splits, samples.starts, strict=True):
        if classes := read_classes(split.first_target, context):
            known = np.unique(np.concatenate(names)).tolist()
            lookup = ClassIndex(known)
            distinct, codes = np.unique(classes.names, return_inverse=True)
            found = [
                (name, None if name.isdigit() else lookup.find(name)) for name in distinct.tolist()
            ]
            respelled = [name if index is None else known[index] for name, index in found]
            rows.append(classes.rows + start)
            names.append(np.array(respelled, str)[codes])
    return SampleClasses(np.concatenate(rows), np.concatenate(names))


def _count_classes(
    classes: SampleClasses, split_names: Sequence[str], splits: Array
) -> Mapping[str, Mapping[str, int]]:
    counts = {}
    for split, split_name in enumerate(split_names):
        names, numbers = np.unique(classes.names[splits[classes.rows] == split], return_counts=True)
        counts[split_name] = dict(zip(names.tolist(), numbers.tolist(), strict=True))
    return counts


def _normalize(descriptors: Descriptors) -> Descriptors:
    """Return centred features, and either those at length 1 or standardized fingerprints."""
    features, fingerprints, kind = descriptors
    features = features - features.mean(axis=0)
    if kind != "numbers":
        return Descriptors(to_unit_length(features), fingerprints, kind)
    deviations = fingerprints.std(axis=0)
    values = (fingerprints - fingerprints.mean(axis=0)) / np.where(deviations > 0, deviations, 1)
    return Descriptors(features, values, kind)
