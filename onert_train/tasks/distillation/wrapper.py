"""`Distillation`: the wrapper that adds a teacher to any task."""

from dataclasses import replace

from ...analysis.heads import find_output_and_num_classes
from ...analysis.model_info import ModelInfo
from ...data.dataset import Dataset
from ...data.sampler import Sampler
from ...errors import DataError, SettingsError
from ...state import ModelState
from ...transforms import changes
from ..base import HeadChange, Task, TaskContext
from ..bound_task import BoundTask
from .binding import bind_distillation
from .compatibility import inherit_teacher_metadata
from .teacher import LABELS, Teacher, get_loss_weight, strip_teacher_weights


class Distillation(Task):
    """Trains a student to match a teacher's outputs, beside the supervised loss if there is one."""

    def __init__(self, task: Task, teacher: Teacher) -> None:
        """`task` is used only if the dataset or its validation data has labels."""
        self._task = task
        self._teacher = teacher

    def adapt_head(self, context: TaskContext) -> HeadChange:
        """Size the head for the labels or else for the teacher, and take the teacher's metadata."""
        dataset = context.dataset
        if find_labelled_dataset(context) is dataset:
            state = inherit_teacher_metadata(context.state, self._teacher, dataset)
            return self._task.adapt_head(context.with_state(state))
        state = _resize_head_without_labels(context, self._teacher)
        return HeadChange(inherit_teacher_metadata(state, self._teacher, dataset))

    def bind(self, context: TaskContext) -> tuple[BoundTask, Sampler]:
        labelled = find_labelled_dataset(context)
        if labelled is None:
            return bind_distillation(context, self._teacher, None, None)
        trains_on_labels = labelled is context.dataset
        try:
            supervised, sampler = self._task.bind(
                replace(context, dataset=labelled, settings=strip_teacher_weights(context.settings))
            )
        except DataError as error:
            if not trains_on_labels:
                raise
            hint = f"To learn from the teacher alone, give --loss-weight {LABELS}=0"
            raise DataError(f"{error}. {hint}") from None
        labelled_sampler = sampler if trains_on_labels else None
        return bind_distillation(context, self._teacher, supervised, labelled_sampler)


def find_labelled_dataset(context: TaskContext) -> Dataset | None:
    """Return the dataset if its labels are to be learned, or else labelled validation data."""
    dataset = context.dataset
    task = context.named_task
    has_labels = dataset.targets or (task and not task.needs_targets)
    if has_labels and get_loss_weight(LABELS, context.settings):
        return dataset
    validation = dataset.validation_for(context.settings)
    if validation and validation.targets:
        return validation.with_options_of(dataset)
    return None


def _resize_head_without_labels(context: TaskContext, teacher: Teacher) -> ModelState:
    """Return the student after `--num-classes`, where `auto` means the teacher's class count."""
    settings = context.settings
    if settings.add_classes:
        raise SettingsError("--add-classes needs labels; --num-classes auto takes the teacher's")
    if not settings.num_classes:
        return context.state
    if settings.num_classes == "auto":
        num_classes = _count_classes(teacher.model)
        context.notifier.info(f"The new head has the teacher's {num_classes:,} classes.")
    else:
        num_classes = int(settings.num_classes)
    loss_at = next(iter(settings.loss_at), None)
    return changes.with_new_head(context.state, loss_at, num_classes, settings.seed)


def _count_classes(model: ModelInfo) -> int:
    if model.detector:
        return model.detector.num_classes
    _, num_classes = find_output_and_num_classes(model.state, None)
    return num_classes
