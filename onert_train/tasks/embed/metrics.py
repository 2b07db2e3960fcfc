"""How well cosine similarity finds a sample's identity, and tells equal identities from others."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...data.tabular.pairs import SCORE
from ...kernels.arrays import Array, blocks
from ..metrics.base import ErrorAnalyzer, ErrorDescription, Metric
from ..metrics.definitions import define_metric
from ..prediction import get_class_name
from .losses import find_pairs, normalize_embeddings

RECALL_AT_1 = define_metric("recall_at_1", "recall@1", is_score=True, needs_all_samples=True)
SPEARMAN = define_metric("spearman", "Spearman correlation", is_score=True, needs_all_samples=True)
EER = define_metric("eer", "equal error rate", needs_all_samples=True)
THRESHOLD = define_metric("threshold", "threshold", needs_all_samples=True)

_MAX_SIMILARITIES = 1 << 20  # In memory at once.
_MAX_COMPARED = 2000  # The error rates compare each sample with at most this many others.
_NUM_BINS = 1 << 16


def _iterate_similarities(units: Array, columns: Array) -> Iterator[tuple[Array, Array]]:
    """Yield blocks of rows, with their similarities to the samples `columns`. Their own is NaN."""
    others = units[columns].T
    for block in blocks(len(units), max(1, _MAX_SIMILARITIES // len(columns))):
        rows = np.arange(block.start, block.stop)
        similarities = units[block] @ others
        similarities[rows[:, None] == columns] = np.nan
        yield rows, similarities


def _find_nearest(units: Array) -> tuple[Array, Array]:
    """Return each sample's nearest other sample, and their similarity."""
    nearest = np.zeros(len(units), np.intp)
    for rows, similarities in _iterate_similarities(units, np.arange(len(units))):
        nearest[rows] = np.nan_to_num(similarities, copy=False, nan=-2).argmax(axis=1)
    return nearest, (units * units[nearest]).sum(axis=1)


def _has_partner(identities: Array) -> Array:
    _, codes, counts = np.unique(identities, return_inverse=True, return_counts=True)
    return np.asarray(counts[codes] > 1)


def _count_by_bin(similarities: Array) -> Array:
    bins = ((similarities + 1) * (_NUM_BINS / 2)).astype(np.intp).clip(0, _NUM_BINS - 1)
    return np.bincount(bins, minlength=_NUM_BINS)


def _find_equal_error_threshold(positives: Array, negatives: Array) -> float:
    """Return the similarity at which both error rates are equal, from two histograms.

    If a range of them is, as when nothing is confused, it is the middle of that.
    """
    false_rejects = (np.cumsum(positives) - positives) / max(1, positives.sum())
    false_accepts = 1 - (np.cumsum(negatives) - negatives) / max(1, negatives.sum())
    gaps = abs(false_rejects - false_accepts)
    return float(np.median(np.flatnonzero(gaps == gaps.min())) * 2 / _NUM_BINS - 1)


class RecallAt1(Metric):
    """The share of samples whose nearest neighbour has their identity, if any other has it."""

    values_per_sample = 2
    sum_count = 2
    compares_samples = True

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        (identities,) = targets
        nearest, _ = _find_nearest(normalize_embeddings(outputs[0])[0])
        out[:, 1] = _has_partner(identities)
        out[:, 0] = out[:, 1] * (identities[nearest] == identities)

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        hits, count = sums
        return {"metrics": {RECALL_AT_1: float(hits / count)}} if count else {}


class EqualErrorRate(Metric):
    """The share of wrong decisions on pairs, where false accepts are as likely as false rejects.

    A sample's row counts its false rejects, positives, false accepts and negatives, and ends with
    the threshold and 1.
    """

    values_per_sample = 6
    sum_count = 6
    compares_samples = True

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        (identities,) = targets
        units, _ = normalize_embeddings(outputs[0])
        columns = np.arange(0, len(units), -(-len(units) // _MAX_COMPARED))

        def iterate_pairs() -> Iterator[tuple[Array, Array, Array, Array]]:
            for rows, similarities in _iterate_similarities(units, columns):
                is_negative = identities[rows, None] != identities[columns]
                yield rows, similarities, ~is_negative & ~np.isnan(similarities), is_negative

        histograms = np.zeros((2, _NUM_BINS))
        for _, similarities, is_positive, is_negative in iterate_pairs():
            histograms[0] += _count_by_bin(similarities[is_positive])
            histograms[1] += _count_by_bin(np.nan_to_num(similarities[is_negative]))
        threshold = _find_equal_error_threshold(*histograms)
        for rows, similarities, is_positive, is_negative in iterate_pairs():
            is_accepted = similarities >= threshold
            masks = is_positive & ~is_accepted, is_positive, is_negative & is_accepted, is_negative
            out[rows, :4] = np.sum(masks, axis=2).T
        out[:, 4:] = threshold, 1

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        false_rejects, positives, false_accepts, negatives, thresholds, count = sums.tolist()
        if not (positives and negatives):
            return {}
        rate = (false_rejects / positives + false_accepts / negatives) / 2
        return {"metrics": {EER: rate, THRESHOLD: thresholds / count}}


class NeighbourAnalyzer(ErrorAnalyzer):
    """Names the identity of a sample's nearest neighbour, if that is not its own."""

    values_per_sample = 3
    compares_samples = True

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        (identities,) = targets
        nearest, similarities = _find_nearest(normalize_embeddings(outputs[0])[0])
        found = np.where(_has_partner(identities), identities[nearest], identities)
        out[...] = np.column_stack([identities, found, similarities])

    def describe_error(self, row: Array) -> ErrorDescription | None:
        if row[0] == row[1]:
            return None
        expected, found = (get_class_name(self._names, int(index)) for index in row[:2])
        return ErrorDescription(expected, found, severity=float(row[2]))


class PairCorrelation(Metric):
    """Spearman's correlation of pairs' similarities with their scores.

    If there are only two different scores, the equal error rate is measured too. A sample's row has
    its pair's similarity and score, and 1 if its partner is there.
    """

    values_per_sample = 3
    sum_count = 0
    keeps_rows = True
    compares_samples = True

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        units, _ = normalize_embeddings(outputs[0])
        first, second = find_pairs(targets[0])
        similarities = (units[first] * units[second]).sum(axis=1)
        rows = np.column_stack([similarities, targets[0][first, SCORE], np.ones(len(first))])
        out[first] = rows
        out[second] = rows

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        similarities, scores, _ = sums[sums[:, 2] > 0].T
        levels = np.unique(scores)
        if len(levels) < 2 or not np.ptp(similarities):
            return {}
        metrics = {SPEARMAN: float(np.corrcoef(_rank(similarities), _rank(scores))[0, 1])}
        if len(levels) == 2:
            negatives, positives = (similarities[scores == level] for level in levels)
            threshold = _find_equal_error_threshold(*map(_count_by_bin, (positives, negatives)))
            rate = (np.mean(positives < threshold) + np.mean(negatives >= threshold)) / 2
            metrics |= {EER: float(rate), THRESHOLD: threshold}
        return {"metrics": metrics}


def _rank(values: Array) -> Array:
    """Return each value's rank. Equal values share the mean of theirs."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[codes])
