"""`Progress`: the epochs and steps that a run has done, and their results."""

from dataclasses import dataclass, field
from typing import Literal

from ..kernels.arrays import Array
from ..tasks.metrics.results import Evaluation
from .results import Epoch

Stage = Literal["head", "main"]


@dataclass
class Progress:
    """The position of a run in its epochs.

    Shuffling and augmentation depend only on the seed and this position, so a checkpoint needs no
    state of a random generator.
    """

    history: list[Epoch] = field(default_factory=list)  # The finished epochs.
    step: int = 0  # The number of steps done in the current epoch.
    sums: Array | None = None  # The sums of losses and metrics over those steps.
    seconds: float = 0.0  # The time that those steps took.
    stage: Stage = "main"
    head: Epoch | None = None  # The last of any earlier epochs that trained only the last layer.
    final: Evaluation | None = None  # The exported model's validation, after the last epoch.

    def __post_init__(self) -> None:
        self._best_epoch = min(self.history, key=_get_monitored_loss, default=None)

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.history)

    def add_step(self, sums: Array, seconds: float) -> None:
        self.sums = sums if self.sums is None else self.sums + sums
        self.step += 1
        self.seconds += seconds

    def finish_epoch(self, training: Evaluation, validation: Evaluation | None) -> Epoch:
        """Add the current epoch to the history, return it, and start the next one."""
        epoch = Epoch(
            epoch=self.epoch + 1,
            loss=training.loss,
            accuracy=training.accuracy,
            val_loss=validation.loss if validation else None,
            val_accuracy=validation.accuracy if validation else None,
            ms_per_step=1000 * self.seconds / self.step,
            losses=training.losses,
            val_losses=validation.losses if validation else None,
            metrics=training.metrics,
            val_metrics=validation.metrics if validation else None,
        )
        self.history.append(epoch)
        self._best_epoch = min(self._best_epoch or epoch, epoch, key=_get_monitored_loss)
        self.step = 0
        self.sums = None
        self.seconds = 0.0
        return epoch

    def get_best_epoch(self) -> Epoch:
        """Return the first epoch with the lowest monitored loss."""
        assert self._best_epoch is not None
        return self._best_epoch


def _get_monitored_loss(epoch: Epoch) -> float:
    """Return the validation loss, or the training loss if there is no validation data."""
    return epoch.loss if epoch.val_loss is None else epoch.val_loss
