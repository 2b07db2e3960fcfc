"""`Run`: the objects and the changing state that the loop shares with its callbacks."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from ..messages import Notifier
from ..state import ModelState
from ..tasks.metrics.results import Evaluation
from .config import RunConfig
from .evaluator import Evaluator
from .exporter import ModelExporter
from .progress import Progress
from .results import Observer, RunInfo
from .run_info import describe_run
from .trainer import Trainer

if TYPE_CHECKING:
    from .callbacks.base import Callback


class Run:
    """One training stage in progress: the main one, or an earlier one for the last layer alone."""

    def __init__(
        self,
        trainer: Trainer,
        config: RunConfig,
        observer: Observer,
        callbacks: Sequence["Callback"],
    ) -> None:
        self.trainer = trainer
        self.setup = trainer.setup
        self.config = config
        self.observer = observer
        self.callbacks = callbacks
        self.notifier = Notifier(observer.on_note)
        self.exporter = ModelExporter(trainer)
        self.evaluator = Evaluator(trainer, self.exporter, observer)

        self.progress = Progress()
        self.initial_evaluation: Evaluation | None = None  # None on random samples.
        self.is_resumed = False  # Whether it has continued from a checkpoint.
        self.is_resumable = False  # Whether it was interrupted, and a checkpoint can continue it.
        self.should_finish = False  # A callback sets this to make the current epoch the last.
        self.learning_rate_scale = 1.0  # A callback may lower the scheduled learning rate.
        # What the user's model should become if the run ended now. None leaves it unchanged.
        self.result: ModelState | ModelExporter | None = None

    @cached_property
    def info(self) -> RunInfo:
        """The run's description. It is cached, so read it only from `on_start` on."""
        return describe_run(self.trainer)

    @property
    def is_finished(self) -> bool:
        return self.should_finish or self.progress.epoch >= self.config.epochs

    def use_trained_weights(self) -> None:
        """Make the trainer's weights the result, as they are now and after later steps."""
        self.result = self.exporter
