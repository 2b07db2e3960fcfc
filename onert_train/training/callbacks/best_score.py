"""Remembers the best weights that a run with an automatic recipe has measured."""

from typing import NamedTuple

from ...tasks.metrics.definitions import find_main_score
from ...tasks.metrics.results import Evaluation
from ..results import Epoch
from ..run import Run
from ..snapshot import Snapshot
from ..task_defaults import has_mixable_clips
from .base import Callback, CallbackState

_MIXED_CLIPS_SHARE = 0.75  # Of the epochs.


class Rank(NamedTuple):
    """How good some weights are. The main metric decides, and then the loss. Higher is better."""

    score: float  # 0 if the task has no main metric.
    negative_loss: float

    @classmethod
    def of(cls, evaluation: Evaluation) -> "Rank":
        score = find_main_score(evaluation.accuracy, evaluation.metrics)
        return cls(score.value if score else 0, -evaluation.loss)


class BestScore(Callback):
    """Takes a snapshot after the head stage, and after each epoch that validates best so far."""

    name = "best_score"

    def __init__(self) -> None:
        self.weights: Snapshot | None = None
        self.epoch = 0  # 0 stands for the head stage.
        self._rank: Rank | None = None

    def record_head_stage(self, run: Run) -> None:
        """Take the weights that the head stage has left, if there was one."""
        if head := run.progress.head:
            self.weights = run.trainer.snapshot()
            self._rank = _rank_epoch(head)

    def on_epoch_end(self, run: Run, epoch: Epoch) -> None:
        if _is_too_early(run, epoch):
            return
        rank = _rank_epoch(epoch)
        if rank is not None and (self._rank is None or rank > self._rank):
            self.weights = run.trainer.snapshot()
            self.epoch = epoch.epoch
            self._rank = rank

    def state_dict(self) -> CallbackState | None:
        if self.weights is None:
            return None
        rank = self._rank._asdict() if self._rank else {}
        return CallbackState(self.weights, {"epoch": self.epoch, **rank})

    def load_state_dict(self, state: CallbackState) -> None:
        values = state.values or {}
        self.weights = state.weights
        self.epoch = int(values["epoch"])
        if "score" in values:
            self._rank = Rank(values["score"], values["negative_loss"])


def _is_too_early(run: Run, epoch: Epoch) -> bool:
    """Return whether a model is still learning to bear noise, which clean clips do not measure."""
    is_mixed = run.config.augment and has_mixable_clips(run.setup.task, run.setup.training)
    return is_mixed and epoch.epoch < _MIXED_CLIPS_SHARE * run.config.epochs


def _rank_epoch(epoch: Epoch) -> Rank | None:
    """Return an epoch's rank on the validation data, or None without any."""
    if epoch.val_loss is None:
        return None
    score = find_main_score(epoch.val_accuracy, epoch.val_metrics)
    return Rank(score.value if score else 0, -epoch.val_loss)
