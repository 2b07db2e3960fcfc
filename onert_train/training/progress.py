"""Where a run stands. With the seed, this is all of its random state."""

from dataclasses import dataclass, field

import numpy as np

from ..data.dataset import Augmentation, Dataset
from ..kernels.arrays import Array
from ..settings import Settings
from .results import Epoch


@dataclass
class Progress:
    history: list[Epoch] = field(default_factory=list)
    step: int = 0  # Steps done in the current epoch.
    tally: list[list[float]] = field(default_factory=list)  # Of those steps.
    seconds: float = 0.0

    @property
    def epoch(self) -> int:
        """Epochs done."""
        return len(self.history)

    def best_epoch(self) -> Epoch:
        """The first with the lowest validation loss, or training loss if there is no validation."""
        return min(self.history, key=_watched)

    def has_stalled(self, patience: int | None) -> bool:
        return bool(patience and self.history and self.epoch - self.best_epoch().epoch >= patience)


def _watched(epoch: Epoch) -> float:
    return epoch.loss if epoch.val_loss is None else epoch.val_loss


def epoch_rows(dataset: Dataset, settings: Settings, epoch: int) -> Array:
    if not settings.shuffle:
        return dataset.rows
    return np.random.default_rng([settings.seed, 0, epoch]).permutation(dataset.rows)


def augmentation(settings: Settings, epoch: int) -> Augmentation | None:
    if not (settings.flip or settings.crop):
        return None
    return Augmentation(settings.seed, epoch, settings.flip, settings.crop)


def steps_per_epoch(dataset: Dataset, settings: Settings) -> int:
    return -(-len(dataset) // settings.batch_size)
