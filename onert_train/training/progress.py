"""Where a run stands. With the seed, this is all of its random state."""

from dataclasses import dataclass, field

from ..kernels.arrays import Array
from ..tasks.scoring import Evaluation
from .results import Epoch
from .snapshot import Snapshot


@dataclass
class Progress:
    history: list[Epoch] = field(default_factory=list)
    step: int = 0  # Steps done in the current epoch.
    sums: Array | None = None  # Of those steps.
    seconds: float = 0.0
    best: Snapshot | None = None  # The weights of the best epoch, if they are kept.
    final: Evaluation | None = None  # Of the model as written, if the last validation gave it.

    @property
    def epoch(self) -> int:
        """Epochs done."""
        return len(self.history)

    def add_step(self, sums: Array, seconds: float) -> None:
        self.sums = sums if self.sums is None else self.sums + sums
        self.step += 1
        self.seconds += seconds

    def close_epoch(self, trained: Evaluation, held_out: Evaluation | None) -> Epoch:
        epoch = Epoch(
            epoch=self.epoch + 1,
            loss=trained.loss,
            accuracy=trained.accuracy,
            val_loss=held_out.loss if held_out else None,
            val_accuracy=held_out.accuracy if held_out else None,
            ms_per_step=1000 * self.seconds / self.step,
            losses=_by_output(trained),
            val_losses=_by_output(held_out),
        )
        self.history.append(epoch)
        self.step, self.sums, self.seconds = 0, None, 0.0
        return epoch

    def best_epoch(self) -> Epoch:
        """The first with the lowest validation loss, or training loss if there is no validation."""
        return min(self.history, key=_watched)

    def has_stalled(self, patience: int | None) -> bool:
        return bool(patience and self.history and self.epoch - self.best_epoch().epoch >= patience)


def _watched(epoch: Epoch) -> float:
    return epoch.loss if epoch.val_loss is None else epoch.val_loss


def _by_output(figures: Evaluation | None) -> dict[str, float] | None:
    outputs = figures.outputs if figures else ()
    return {output.name: output.loss for output in outputs} if len(outputs) > 1 else None
