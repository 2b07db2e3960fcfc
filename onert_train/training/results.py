"""The public results of a run, and `Observer`, through which a user follows one.

The field names are also the keys in reports, logs and checkpoints.
"""

import inspect
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..analysis.costs import Costs
from ..errors import TrainingWarning
from ..messages import Message
from ..runtime.step_hooks import OperatorTime
from ..settings import Settings
from ..tasks.metrics.results import Evaluation


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """The losses and metrics of one epoch. The `val_` fields are None without validation data.

    `loss` is the mean over the epoch's samples, each measured before the update that used it. If
    a model has several losses, `loss` is their weighted sum, and `losses` has them by output name.
    `metrics` has the task's metrics other than accuracy.
    """

    epoch: int  # Counted from 1.
    loss: float
    accuracy: float | None = None
    val_loss: float | None = None
    val_accuracy: float | None = None
    ms_per_step: float
    losses: Mapping[str, float] | None = field(default=None, hash=False)
    val_losses: Mapping[str, float] | None = field(default=None, hash=False)
    metrics: Mapping[str, float] | None = field(default=None, hash=False)
    val_metrics: Mapping[str, float] | None = field(default=None, hash=False)


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """A description of a run: its settings, its sizes and how it executes."""

    settings: Settings  # With every automatic choice filled in.
    losses: Mapping[str, str]  # The name of each output's loss.
    samples: int  # The number of training samples.
    validation_samples: int
    steps_per_epoch: int
    trained_parameters: int
    backend: str  # A description of the kernels in use.
    workers: int  # The number of threads that share a batch.
    micro_batch: int  # The number of samples that a worker runs at once.
    recomputes: bool  # Whether the backward pass recomputes activations to save memory.
    caches_front: bool  # Whether the features of a frozen backbone are computed only once.
    planned_bytes: int  # The predicted peak memory of the process.
    ranks: int  # The number of MPI processes.


@dataclass(frozen=True, kw_only=True)
class History:
    """The result of `fit`.

    `before` and `after` are measured on the same samples: the validation data, or else a sample
    of the training data.
    """

    info: RunInfo
    epochs: Sequence[Epoch]
    # The model as `save` writes it, if that can differ from what the last epoch measured.
    final: Evaluation | None = None
    profile: Sequence[OperatorTime] = field(default_factory=tuple)  # Filled by `--profile`.
    before: Evaluation | None = None  # The starting model.
    after: Evaluation | None = None  # The model as `save` writes it.
    head: Epoch | None = None  # The last of any earlier epochs that trained only the last layer.
    is_worse: bool = False  # Whether `after` is worse than `before`, beyond noise.
    # These are set if the run fits the model to a device.
    costs_before: Costs | None = None
    costs_after: Costs | None = None
    unpruned: Evaluation | None = None  # The model before pruning, on the samples of `after`.
    misses_budget: bool = False  # Whether `costs_after` exceeds `max_size` or `max_arena`.


class Observer:
    """Receives the events of a run. Subclass it, and override the methods that you need.

    All calls come from the thread that called `fit`.
    """

    def on_note(self, text: Message) -> None:
        """Called with a sentence for the user. Its `severity` is "info" or "warning".

        Unless it is overridden, a warning is raised as a `TrainingWarning` through `warnings`.
        """
        if getattr(text, "severity", None) == "warning":
            warnings.warn(
                text.removeprefix("Warning: "), TrainingWarning, _count_frames_in_package()
            )

    def on_start(self, info: RunInfo) -> None:
        """Called just before the first epoch."""

    def on_progress(self, stage: str, done: int, total: int) -> None:
        """Called after each batch of a stage, such as "Training" or "Evaluating"."""

    def on_step(self, step: int, loss: float) -> None:
        """Called after each update, with its number from 1 and its batch's loss before it."""

    def on_epoch(self, epoch: Epoch) -> None:
        """Called after each epoch. A resumed run first calls it for the checkpoint's epochs."""

    def should_stop_early(self) -> bool:
        """Return True to make the epoch that has just ended the last. `fit` returns as usual."""
        return False

    def should_stop(self) -> bool:
        """Return True to make `fit` save its checkpoint and raise KeyboardInterrupt."""
        return False


class StopRequested(KeyboardInterrupt):
    """The observer asked to stop. It is raised between steps, where the run is consistent."""


def _count_frames_in_package() -> int:
    """Return the `stacklevel` at which a warning from the caller points to the user's own code."""
    package = __name__.partition(".")[0]
    for level, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe())):
        if frame.f_globals.get("__name__", "").partition(".")[0] != package:
            return level
    return 1
