"""Rollback: if training diverges, restore the last good weights and lower the learning rate."""

import math

from ..callbacks.base import Callback, CallbackState, StepResult
from ..run import Run
from ..snapshot import Snapshot
from ..trainer import Trainer
from . import constants
from .lr_finder import LRFinder


class DivergenceRollback(Callback):
    """Watches the loss on a fixed batch. It is used only if the run chooses its learning rate."""

    name = "fallback"  # Its key in checkpoint files.

    def __init__(self, finder: LRFinder) -> None:
        self.finder = finder
        self._good_weights: Snapshot | None = None  # None after resuming a run that had none.
        self._lowest_loss = math.inf
        self._lr_scale = 1.0

    def remember_start(self, trainer: Trainer) -> None:
        """Take the current weights as the first good ones."""
        self._good_weights = trainer.snapshot()
        self._lowest_loss = trainer.compute_loss(self.finder.batch)

    def on_start(self, run: Run) -> None:
        run.learning_rate_scale = self._lr_scale

    def on_step_end(self, run: Run, step: StepResult) -> None:
        is_last = step.number == step.total
        interval = max(constants.MIN_STEPS_BETWEEN_CHECKS, step.total // constants.CHECKS_PER_RUN)
        if self._good_weights is None or (step.number % interval and not is_last):
            return
        loss = run.trainer.compute_loss(self.finder.batch)
        lowest = self._lowest_loss
        if loss <= lowest + (constants.SUSPICIOUS_RISE - 1) * abs(lowest):
            self._good_weights = run.trainer.snapshot()
            self._lowest_loss = min(loss, lowest)
            return
        rise_to_guessing = self.finder.compute_guessing_loss(run.trainer) - lowest
        share = constants.DIVERGED_SHARE_AT_END if is_last else constants.DIVERGED_SHARE
        if not loss - lowest < share * rise_to_guessing:  # Also true for NaN.
            self._roll_back(run, f"has risen from {lowest:.3g} to {loss:.3g}")

    def on_divergence(self, run: Run) -> bool:
        if self._good_weights is None:
            return False
        self._roll_back(run, "is not finite")
        return True

    def _roll_back(self, run: Run, symptom: str) -> None:
        assert self._good_weights is not None
        run.trainer.restore(self._good_weights)
        run.trainer.reset_optimizer()
        self._lr_scale /= constants.ROLLBACK_LR_DIVISOR
        run.learning_rate_scale = self._lr_scale
        run.notifier.info(
            f"After step {run.trainer.step_count} the loss {symptom}. The run goes back to its "
            f"last good weights, and continues at 1/{round(1 / self._lr_scale)} of the chosen "
            "learning rate."
        )

    def state_dict(self) -> CallbackState | None:
        if self._good_weights is None:
            return None
        values = {"lowest_loss": self._lowest_loss, "factor": self._lr_scale}
        return CallbackState(self._good_weights, values)

    def load_state_dict(self, state: CallbackState) -> None:
        values = state.values or {}
        self._good_weights = state.weights
        self._lowest_loss = values["lowest_loss"]
        self._lr_scale = values["factor"]
