"""What a run reports, and the callbacks through which it does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..kernels.arrays import Array
from ..settings import Settings


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """`loss` is the mean over the epoch's samples, each taken before its update."""

    epoch: int
    loss: float
    accuracy: float | None = None
    val_loss: float | None = None
    val_accuracy: float | None = None
    ms_per_step: float


@dataclass(frozen=True, kw_only=True)
class OutputFigures:
    name: str
    loss_name: str
    loss: float
    accuracy: float | None = None
    top_k: int | None = None
    top_k_accuracy: float | None = None
    confusion: Array | None = None  # Counts by true class (rows) and predicted class.
    class_names: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """`loss` is the sum over the outputs; `accuracy` the mean over those that have one."""

    samples: int
    loss: float
    accuracy: float | None
    outputs: Sequence[OutputFigures]


@dataclass(frozen=True, kw_only=True)
class OperatorTime:
    """Seconds of one core, and FLOPs, over the whole run."""

    label: str
    forward_seconds: float
    backward_seconds: float
    forward_flops: float
    backward_flops: float


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    settings: Settings  # With every choice that was left open filled in.
    losses: Mapping[str, str]  # By output.
    samples: int
    validation_samples: int
    steps_per_epoch: int
    trained_parameters: int
    backend: str
    workers: int
    micro_batch: int
    recomputes: bool
    caches_front: bool
    planned_bytes: int
    ranks: int


@dataclass(frozen=True, kw_only=True)
class History:
    info: RunInfo
    epochs: Sequence[Epoch]
    final: Evaluation | None = None  # Of the model as `save` writes it, if that differs.
    profile: Sequence[OperatorTime] = field(default_factory=tuple)


class Observer:
    """Subclass this to follow a run. All calls come from the thread that called `fit`."""

    def on_note(self, text: str) -> None:
        """Something that the user should know, as a sentence."""

    def on_start(self, info: RunInfo) -> None:
        """Just before the first epoch."""

    def on_progress(self, stage: str, done: int, total: int) -> None:
        """After each step of a stage, such as "Training"."""

    def on_epoch(self, epoch: Epoch) -> None:
        """After each epoch, and on resuming for those that the checkpoint holds."""

    def should_stop(self) -> bool:
        """If true, `fit` saves its checkpoint and raises KeyboardInterrupt."""
        return False


class StopRequested(KeyboardInterrupt):
    """Raised between steps, where the run's state is whole."""
