"""The classification task."""

import math
from collections.abc import Sequence

from ...data.columns import Column
from ...data.dataset import Dataset
from ...data.targets import ClassAxis, compute_target_statistics
from ...errors import DataError, SettingsError
from ...kernels.arrays import Array
from ...transforms.head.append import ensure_head
from ...transforms.head.sigmoid import with_sigmoid_output
from ..base import HeadChange, TaskContext
from ..objective import FedObjective, Feeds
from ..outputs.description import OutputInfo
from ..prediction import Postprocessor, Prediction, PredictionIO, require_name_count
from ..standard import StandardTask
from .open_set_objective import make_open_set_classification
from .prediction import ClassPredictionFormat, describe_class_output, rank_classes


class ClassifyTask(StandardTask):
    """Single-label and multi-label classification, of whole samples or of each position."""

    name = "classify"
    predicts_classes = True

    def matches(self, context: TaskContext) -> bool:
        """Match unless another task is named. `make_objectives` then looks at the targets."""
        return context.settings.task in (None, self.name)

    def adapt_head(self, context: TaskContext) -> HeadChange:
        """Apply `--num-classes` or `--add-classes`. A model without a head first gets one.

        A new head ends in a sigmoid if samples can have several classes.
        """
        settings = context.settings
        wants_head = settings.num_classes and not settings.loss_at
        if wants_head and _may_be_sample_classes(targets := context.dataset.first_target):
            state = ensure_head(context.state, may_pool=targets is not None)
            if state is not context.state:
                context.notifier.info("The model ends in features, so a head is added after them.")
            if settings.loss != "cce" and _is_multi_label(context.dataset):
                state = with_sigmoid_output(state)
                context.notifier.info("Samples have any number of classes, so each gets a sigmoid.")
            context = context.with_state(state)
        return super().adapt_head(context)

    def make_objectives(
        self, context: TaskContext, outputs: Sequence[OutputInfo], inputs: Feeds
    ) -> Sequence[FedObjective]:
        """Return an objective for each output whose targets are classes."""
        objectives = []
        for output in outputs:
            if objective := make_open_set_classification(output, context):
                objectives.append(objective)
            elif context.settings.task:
                raise DataError(
                    f"--task {context.settings.task}: there are no classes in the targets of "
                    f"'{output.port.name}'"
                )
        return objectives

    def matches_prediction(self, context: TaskContext) -> bool:
        """Let the output's shape decide between classes and masks, unless another task is named."""
        return context.named_task is None or context.named_task.predicts_classes

    def make_postprocessor(self, context: TaskContext, io: PredictionIO) -> Postprocessor | None:
        output = describe_class_output(context, io)
        if output is None or not output.is_vector:
            return None
        if not output.holds_indices:
            require_name_count(context.class_names, math.prod(output.port.sample_shape))
        if output.holds_indices and context.min_score is not None:
            raise SettingsError("--min-score needs scores, but the model outputs only classes")

        def process(outputs: Sequence[Array], row: int) -> list[Prediction]:
            return rank_classes(outputs[0].ravel(), output, context.min_score)

        return Postprocessor(ClassPredictionFormat(), process, takes_min_score=True)


def _may_be_sample_classes(targets: Column | None) -> bool:
    """Return whether the targets, if there are any, are one label or a row of 0 and 1 each."""
    if targets is None:
        return True
    if not targets.has_values or len(targets.shape) > 2:
        return False
    size = math.prod(targets.shape[1:])
    if size == 1 or targets.dtype.kind in "US":
        return size == 1
    return compute_target_statistics(targets, ClassAxis(size)).is_binary


def _is_multi_label(dataset: Dataset) -> bool:
    """Return whether the targets are rows of 0 and 1, of which some have not exactly one 1."""
    for split in dataset, dataset.validation:
        targets = split.first_target if split else None
        if targets is None or len(targets.shape) != 2 or targets.dtype.kind in "US":
            continue
        statistics = compute_target_statistics(targets, ClassAxis(targets.shape[1]))
        if targets.shape[1] > 1 and statistics.is_binary and not statistics.is_one_hot:
            return True
    return False


TASK = ClassifyTask()
