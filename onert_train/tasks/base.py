"""`Task`, the extension point for everything that differs between kinds of learning problems."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from ..analysis.model_info import ModelInfo
from ..data.base import DataKind
from ..data.dataset import Dataset
from ..data.sampler import Sampler
from ..errors import SettingsError
from ..messages import SILENT, Notifier
from ..settings import Settings, flag_for, list_non_default, require_number
from ..state import ModelState
from .bound_task import BoundTask
from .defaults import TaskDefaults
from .distillation.teacher import Teacher
from .generation import TextGenerator
from .outputs.class_names import extend_with_added_classes
from .outputs.head_size import resize_head
from .prediction import AnnotationReader, Postprocessor, PredictionBatch, PredictionIO
from .registry import get_task

Purpose = Literal["train", "evaluate", "compare", "predict", "timeline"]


@dataclass(frozen=True, eq=False)
class TaskContext:
    """The model, dataset and settings that a task is asked about."""

    model: ModelInfo
    dataset: Dataset
    settings: Settings
    notifier: Notifier = SILENT
    synthetic_samples: int = 0  # Above 0 in a smoke run, which draws this many random samples.
    purpose: Purpose = "train"
    min_score: float | None = None  # The user's threshold for classes and boxes.
    max_tokens: int | None = None  # The user's limit for a generated answer.
    index_names: Sequence[str] = ()  # What class indices stand for, if two models share the data.

    def __post_init__(self) -> None:
        require_number("min_score", self.min_score, lambda value: 0 <= value <= 1, "from 0 to 1")

    @property
    def state(self) -> ModelState:
        return self.model.state

    @property
    def named_task(self) -> "Task | None":
        """The task that the user named with `--task`."""
        return get_task(self.settings.task) if self.settings.task else None

    @cached_property
    def class_names(self) -> list[str]:
        """The names from `--labels`, followed by those that `--add-classes` has appended."""
        return extend_with_added_classes(self.dataset.read_class_names(), self.state)

    @property
    def may_open_data(self) -> bool:
        """Whether `Task.matches` may read the dataset's files.

        Without `--task`, it may not in a smoke run, which has no files, or if the model has an
        unsupported operator, which should be reported before any error in the data.
        """
        if self.settings.task:
            return True
        first_output = self.state.find_loss_tensors(self.settings.loss_at)[:1]
        is_blocked = self.state.report.list_unsupported(self.state.graph, first_output)
        return not (self.synthetic_samples or is_blocked)

    def with_state(self, state: ModelState) -> "TaskContext":
        return self if state is self.state else replace(self, model=ModelInfo(state))


class HeadChange(NamedTuple):
    """A model after `--num-classes` or `--add-classes` has been applied."""

    state: ModelState
    kept_classes: int = 0  # How many classes it had before `--add-classes`.


class Task:
    """One kind of learning problem, such as classification or detection.

    Most tasks subclass `StandardTask`, which implements `bind`. A task must set `name` and
    implement `bind`; every other method has a default. To add one, write a package whose module
    `task` defines `TASK`, and add a line to the registry.
    """

    name: ClassVar[str]  # The value of `--task`.
    defaults: ClassVar[TaskDefaults] = TaskDefaults()
    needs_targets: ClassVar[bool] = True
    prediction_data_kind: ClassVar[DataKind] = None  # If `predict` reads files in another way.
    predicts_classes: ClassVar[bool] = False  # Whether its outputs are class scores.
    loss_unit: ClassVar[str] = "sample"  # What the loss is a mean over.
    # The `Settings` fields that it refuses, and the words that follow the flag in the message.
    unsupported_options: ClassVar[Sequence[str]] = ()
    unsupported_reason: ClassVar[str] = "does not go with this task"

    def choose_data_kind(
        self, model: ModelInfo, settings: Settings, input_kind: DataKind
    ) -> DataKind:
        """Return what files should be read as for this model, or None to leave that to others.

        A kind is a string such as "boxes" or "masks". `input_kind` is what the model's input
        suggests by itself: "text", "audio" or None.
        """
        return None

    def matches(self, context: TaskContext) -> bool:
        """Return whether the model, the dataset and the settings call for this task."""
        return context.settings.task == self.name

    def check(self, context: TaskContext) -> None:
        """Raise an error if the task cannot run with this model, dataset and settings."""
        if unsupported := list_non_default(context.settings, self.unsupported_options):
            raise SettingsError(f"{flag_for(unsupported[0])} {self.unsupported_reason}")

    def removes_head(self, context: TaskContext) -> bool:
        """Return whether `adapt_head` changes the model's output without any option for that."""
        return False

    def adapt_head(self, context: TaskContext) -> HeadChange:
        """Apply `--num-classes` or `--add-classes`. By default the last layer is resized."""
        state, kept_classes = resize_head(
            context.state, context.dataset, context.settings, context.notifier
        )
        return HeadChange(state, kept_classes)

    def bind(self, context: TaskContext) -> tuple[BoundTask, Sampler]:
        """Return the losses and metrics for this model, and the samples as the model reads them."""
        raise NotImplementedError

    def hint_for_missing_targets(self, context: TaskContext, outputs: Sequence[int]) -> str:
        """Return a sentence that suggests this task, if it could train the model without targets.

        It is added to the error when another task finds no targets. Otherwise return "".
        """
        return ""

    def distilled_by(self, teacher: Teacher) -> "Task | None":
        """Return this task with a distillation loss of its own, or None for the generic one."""
        return None

    def matches_prediction(self, context: TaskContext) -> bool:
        """Return whether `predict` should call the next three methods. The data has no targets."""
        return context.settings.task == self.name

    def predict_batches(self, context: TaskContext) -> Iterator[PredictionBatch] | None:
        """Return the outputs for `predict`, or None to have it run the usual forward pass."""
        return None

    def find_prediction_tensors(self, context: TaskContext) -> Sequence[int]:
        """Return the tensors that its postprocessor reads beyond the model's outputs."""
        return ()

    def make_postprocessor(self, context: TaskContext, io: PredictionIO) -> Postprocessor | None:
        """Return what turns outputs into predictions, if the model is one for this task."""
        return None

    def make_annotation_reader(self, dataset: Dataset) -> AnnotationReader | None:
        """Return a function from a sample's index to the annotations that `--plot` draws on it.

        None means that the dataset is not one for this task.
        """
        return None

    def make_generator(
        self, model: ModelInfo, tokenizer: Path | None, settings: Settings
    ) -> TextGenerator | None:
        """Return a text generator, if this task has one."""
        return None
