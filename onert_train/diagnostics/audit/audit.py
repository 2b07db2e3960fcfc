"""`audit`: describes a dataset's samples with a model, and lists those that deserve a look."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...data.dataset import Dataset
from ...data.image.boxes import BoxColumn
from ...data.labels import ClassIndex
from ...data.sampler import Sampler
from ...errors import DataError, ModelError
from ...kernels.arrays import Array
from ...random_streams import Stream
from ...tasks.base import TaskContext
from ...training.results import Observer
from .classes import SampleClasses, are_quantities, read_classes
from .duplicates import find_duplicates
from .features import Descriptors, describe_samples
from .labels import find_wrong_labels
from .results import Audit, Finding, SampleSource

_MIN_LABELLED_SAMPLES = 10
_MAX_LABEL_CELLS = 2 << 27  # Samples times classes.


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
    names, labels = _encode_classes(classes, len(samples.splits))
    rng = np.random.default_rng([context.settings.seed, Stream.AUDIT])
    features = _normalize(descriptors)

    def describe(index: int) -> str | None:
        return ", ".join(names[labels[index]].tolist()) or None

    findings = []
    for index, original, score in find_duplicates(descriptors, samples.splits, rng):
        other = samples.get_source(original)
        is_leak = samples.splits[index] != samples.splits[original]
        finding = samples.make_finding(index, other.locate(), score, describe(index))
        sources = [*finding.sources, other]
        findings.append(
            replace(finding, problem="leak" if is_leak else "duplicate", sources=sources)
        )

    has_boxes = isinstance(context.dataset.first_target, BoxColumn)
    has_labels = np.array([not split.no_targets_reason for split in splits.values()])[
        samples.splits
    ]
    if len(names) < 2 or has_boxes or has_labels.sum() < _MIN_LABELLED_SAMPLES:
        context.notifier.info(
            f"The labels are not checked: that needs {_MIN_LABELLED_SAMPLES} samples with classes."
        )
    else:
        indices = np.flatnonzero(has_labels)
        if not has_labels.all():
            features = features[indices]
        is_multi_label = bool((labels[indices].sum(axis=1) != 1).any())
        for position, found, score in find_wrong_labels(
            features, labels[indices], is_multi_label, rng
        ):
            index = int(indices[position])
            suggestion = ", ".join(names[found].tolist()) or "nothing"
            findings.append(samples.make_finding(index, suggestion, score, describe(index)))
    return Audit(
        samples=dict(zip(splits, map(len, samplers), strict=True)),
        class_counts=_count_classes(classes, list(splits), samples.splits),
        findings=sorted(findings, key=lambda finding: -finding.score),
    )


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

    def get_source(self, index: int) -> SampleSource:
        split = self.splits[index]
        columns = [feed.column for feed in self._samplers[split].inputs if not feed.is_constant]
        column = next((column for column in columns if column.texts), columns[0])
        return SampleSource(column, int(index - self.starts[split]))

    def make_finding(self, index: int, other: str, score: float, label: str | None) -> Finding:
        source = self.get_source(index)
        return Finding(
            sample=source.locate(),
            problem="label",
            other=other,
            score=score,
            label=label,
            text=source.column.texts[source.row] if source.column.texts else None,
            sources=[source],
        )


def _read_all_classes(
    context: TaskContext, splits: Sequence[Dataset], samples: _Samples
) -> SampleClasses:
    """Return the classes of all splits, with those of later splits spelled as in the first."""
    rows = [np.zeros(0, int)]
    names = [np.zeros(0, str)]
    for split, start in zip(splits, samples.starts, strict=True):
        if classes := read_classes(split.first_target, context.class_names):
            known = np.unique(np.concatenate(names)).tolist()
            lookup = ClassIndex(known)
            distinct, codes = np.unique(classes.names, return_inverse=True)
            found = [
                (name, None if name.isdigit() else lookup.find(name)) for name in distinct.tolist()
            ]
            respelled = [name if index is None else known[index] for name, index in found]
            rows.append(classes.rows + start)
            names.append(np.array(respelled, str)[codes])
    classes = SampleClasses(np.concatenate(rows), np.concatenate(names))
    return SampleClasses(rows[0], names[0]) if are_quantities(classes) else classes


def _encode_classes(classes: SampleClasses, sample_count: int) -> tuple[Array, Array]:
    """Return the class names, and which classes each sample has, as [samples, classes]."""
    names, codes = np.unique(classes.names, return_inverse=True)
    if sample_count * len(names) > _MAX_LABEL_CELLS:
        raise DataError(
            f"{sample_count:,} samples of {len(names):,} classes are too many; their product must "
            f"be at most {_MAX_LABEL_CELLS:,}. Audit a part of the classes at a time"
        )
    labels = np.zeros((sample_count, len(names)), bool)
    labels[classes.rows, codes] = True
    return names, labels


def _count_classes(
    classes: SampleClasses, split_names: Sequence[str], splits: Array
) -> Mapping[str, Mapping[str, int]]:
    counts = {}
    for split, split_name in enumerate(split_names):
        names, numbers = np.unique(classes.names[splits[classes.rows] == split], return_counts=True)
        counts[split_name] = dict(zip(names.tolist(), numbers.tolist(), strict=True))
    return counts


def _normalize(descriptors: Descriptors) -> Array:
    """Centre and scale the descriptors in place. Return the features that predict the labels."""
    features, fingerprints, kind = descriptors
    features -= features.mean(axis=0)
    if kind != "numbers":
        features /= np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-30)
        return features
    deviations = fingerprints.std(axis=0)
    fingerprints -= fingerprints.mean(axis=0)
    fingerprints /= np.where(deviations > 0, deviations, 1)
    # A model for arrays may be untrained, so their own values count as much as its features.
    parts = features, fingerprints
    return np.hstack([part / (np.sqrt(part.var(axis=0).sum()) or 1) for part in parts])
