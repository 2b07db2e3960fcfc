"""The objectives of an embedding: for samples with identities, and for pairs with scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...data.arrays.feed import ArrayFeed
from ...data.columns import ArrayColumn, Column
from ...data.feed import Feed
from ...data.labels import factorize_labels
from ...data.sampler import Sampler
from ...data.tabular.pairs import PAIR, ScoredPairColumn
from ...errors import DataError
from ...messages import Notifier
from ..metrics.base import ErrorAnalyzer
from ..metrics.results import Evaluation
from ..objective import Feeds, Objective
from .metrics import EER, SPEARMAN, NeighbourAnalyzer


def list_identities(column: Column) -> list[str]:
    """Return the distinct labels of a column that has one for each sample."""
    if not column.has_values or math.prod(column.shape[1:]) != 1:
        raise DataError(
            f"--task embed needs one label for each sample, or a table of pairs, but "
            f"{column.origin} has other targets"
        )
    return list(factorize_labels(_as_text(column))[0].tolist())


def _as_text(column: Column) -> Column:
    if column.dtype.kind in "US":
        return column
    return ArrayColumn(np.char.mod("%.15g", column.read_all()), column.origin)


@dataclass(frozen=True, eq=False, kw_only=True)
class IdentityObjective(Objective):
    """Brings the samples of each identity together. Each dataset may have other identities."""

    identity_names: Sequence[str]  # Those of the first dataset and of its validation data.

    @property
    def is_unaffected_by_noise(self) -> bool:
        return True

    def make_feed(self, column: Column, inputs: Feeds) -> Feed:
        if isinstance(column, ScoredPairColumn):
            raise DataError(f"{column.origin} has scores, unlike the training data")
        indices = {name: index for index, name in enumerate(self.identity_names)}
        known = [indices.setdefault(name, len(indices)) for name in list_identities(column)]
        identities = np.array(known)[factorize_labels(_as_text(column))[1].ravel()]
        feed = ArrayFeed(ArrayColumn(identities, column.origin), (), np.int64)
        feed.identities = identities
        return feed

    def select_training_samples(self, sampler: Sampler, notifier: Notifier) -> Sampler:
        assert sampler.identities is not None
        _, counts = np.unique(sampler.identities[sampler.rows], return_counts=True)
        if len(counts) < 2 or counts.max() < 2:
            raise DataError(
                f"an embedding needs two identities or more, some with several samples, but the "
                f"training data has {len(sampler):,} samples of {len(counts):,}"
            )
        return sampler

    def estimate_skill(self, evaluation: Evaluation) -> float:
        return 1 - 2 * (evaluation.metrics or {}).get(EER, 0.5)

    def make_error_analyzers(self) -> Sequence[ErrorAnalyzer]:
        return [NeighbourAnalyzer(self.identity_names)]


@dataclass(frozen=True, eq=False, kw_only=True)
class PairObjective(Objective):
    """Orders the similarities of pairs as their scores are. Each pair counts as an identity."""

    @property
    def is_unaffected_by_noise(self) -> bool:
        return True

    def make_feed(self, column: Column, inputs: Feeds) -> Feed:
        if not isinstance(column, ScoredPairColumn):
            raise DataError(f"{column.origin} has no pairs with scores, unlike the training data")
        feed = ArrayFeed(column, column.shape[1:])
        feed.identities = column.read_all()[:, PAIR].astype(np.intp)
        return feed

    def estimate_skill(self, evaluation: Evaluation) -> float:
        return (evaluation.metrics or {}).get(SPEARMAN, 0.0)
