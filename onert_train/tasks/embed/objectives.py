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
from ...kernels.arrays import Array
from ...messages import Notifier
from ..metrics.base import ErrorAnalyzer
from ..objective import Feeds, Objective
from ..probe import Probe
from .metrics import EER, SPEARMAN, NeighbourAnalyzer

# The factors on the learning rate at two skills, where 0 is guessing and 1 is perfect. Larger steps
# fit the training identities at the cost of all others, most of all in a text model.
_SKILLS = (0.7, 0.95)
_LR_FACTORS = (0.3, 0.01)
_PROBE_SAMPLES = 256


def list_identities(column: Column) -> list[str]:
    """Return the distinct labels of a column that has one for each sample."""
    if not column.has_values or math.prod(column.shape[1:]) != 1:
        raise DataError(
            f"--task embed needs one label for each sample, or a table of pairs, but "
            f"{column.origin} has other targets"
        )
    return list(factorize_labels(_as_text(column))[0].tolist())


def _require_comparable(identities: Array, origin: str) -> None:
    _, counts = np.unique(identities, return_counts=True)
    if len(counts) < 2 or counts.max() < 2:
        raise DataError(
            f"an embedding needs two identities or more, some with several samples, but {origin} "
            f"has {len(identities):,} samples of {len(counts):,}. In a table of pairs, name the "
            "columns anchor and positive"
        )


def _as_text(column: Column) -> Column:
    if column.dtype.kind in "US":
        return column
    return ArrayColumn(np.char.mod("%.15g", column.read_all()), column.origin)


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbeddingObjective(Objective):
    """What the objectives for identities and for scored pairs share."""

    @property
    def allows_noise(self) -> bool:
        return True

    def choose_lr_factor(self, probe: Probe) -> float:
        """Return a lower factor the better the embedding is, since it then has more to lose."""
        if not probe.is_pretrained():
            return 1.0
        if probe.has_texts:
            return min(_LR_FACTORS)
        metrics = probe.evaluate(_PROBE_SAMPLES).metrics or {}
        skill = 1 - 2 * metrics[EER] if EER in metrics else metrics.get(SPEARMAN, 0.0)
        return float(np.exp(np.interp(skill, _SKILLS, np.log(_LR_FACTORS))))


@dataclass(frozen=True, eq=False, kw_only=True)
class IdentityObjective(EmbeddingObjective):
    """Brings the samples of each identity together. Each dataset may have other identities."""

    identity_names: Sequence[str]  # Those of the first dataset and of its validation data.

    def make_feed(self, column: Column, inputs: Feeds) -> Feed:
        if isinstance(column, ScoredPairColumn):
            raise DataError(f"{column.origin} has scores, unlike the training data")
        indices = {name: index for index, name in enumerate(self.identity_names)}
        known = [indices.setdefault(name, len(indices)) for name in list_identities(column)]
        identities = np.array(known)[factorize_labels(_as_text(column))[1].ravel()]
        _require_comparable(identities, column.origin)
        feed = ArrayFeed(ArrayColumn(identities, column.origin), (), np.int64)
        feed.identities = identities
        return feed

    def select_training_samples(self, sampler: Sampler, notifier: Notifier) -> Sampler:
        assert sampler.identities is not None
        _require_comparable(sampler.identities[sampler.rows], "the training data")
        return sampler

    def make_error_analyzers(self) -> Sequence[ErrorAnalyzer]:
        return [NeighbourAnalyzer(self.identity_names)]


@dataclass(frozen=True, eq=False, kw_only=True)
class PairObjective(EmbeddingObjective):
    """Orders the similarities of pairs as their scores are. Each pair counts as an identity."""

    def make_feed(self, column: Column, inputs: Feeds) -> Feed:
        if not isinstance(column, ScoredPairColumn):
            raise DataError(f"{column.origin} has no pairs with scores, unlike the training data")
        feed = ArrayFeed(column, column.shape[1:])
        feed.identities = column.read_all()[:, PAIR].astype(np.intp)
        return feed
