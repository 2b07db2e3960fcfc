"""`--keep-best`: remembers the weights of the epoch with the lowest loss."""

from ..results import Epoch
from ..run import Run
from ..snapshot import Snapshot
from .base import Callback, CallbackState


class BestWeights(Callback):
    """Takes a snapshot after each epoch that is the best so far."""

    name = "best"

    def __init__(self) -> None:
        self.weights: Snapshot | None = None

    def on_epoch_end(self, run: Run, epoch: Epoch) -> None:
        if run.config.keep_best and run.progress.get_best_epoch() is epoch:
            self.weights = run.trainer.snapshot()

    def state_dict(self) -> CallbackState | None:
        return CallbackState(self.weights) if self.weights else None

    def load_state_dict(self, state: CallbackState) -> None:
        self.weights = state.weights
