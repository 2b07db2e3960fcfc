"""The classification task."""

import math
from collections.abc import Sequence

from ...data.columns import Column
from ...data.targets import ClassAxis, compute_target_statistics
from ...errors import DataError
from ...transforms.head.append import ensure_head
from ..base import HeadChange, TaskContext
from ..objective import FedObjective, Feeds
from ..outputs.description import OutputInfo
from ..prediction import Postprocessor, PredictionIO, require_name_count
from ..standard import StandardTask
from .objective import make_classification
from .prediction import ClassPredictionFormat, describe_class_output, rank_classes


class ClassifyTask(StandardTask):
    """Single-label and multi-label classification, of whole samples or of each position."""

    name = "classify"
    predicts_classes = True

    def matches(self, context: TaskContext) -> bool:
        """Match unless another task is named. `make_objectives` then looks at the targets."""
        return context.settings.task in (None, self.name)

    def adapt_head(self, context: TaskContext) -> HeadChange:
        """Apply `--num-classes` or `--add-classes`. A model without a head first gets one."""
        settings = context.settings
        wants_head = settings.num_classes and not settings.loss_at
        if wants_head and _may_be_sample_classes(targets := context.dataset.first_target):
            state = ensure_head(context.state, may_pool=targets is not None)
            if state is not context.state:
                context.notifier.info("The model ends in features, so a head is added after them.")
            context = context.with_state(state)
        return super().adapt_head(context)

    def make_objectives(
        self, context: TaskContext, outputs: Sequence[OutputInfo], inputs: Feeds
    ) -> Sequence[FedObjective]:
        """Return an objective for each output whose targets are classes."""
        objectives = []
        for output in outputs:
            if objective := make_classification(output, context):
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
        return Postprocessor(
            ClassPredictionFormat(), lambda outputs, row: rank_classes(outputs[0].ravel(), output)
        )


def _may_be_sample_classes(targets: Column | None) -> bool:
    """Return whether the targets, if there are any, are one label or one-hot row per sample."""
    if targets is None:
        return True
    if not targets.has_values or len(targets.shape) > 2:
        return False
    size = math.prod(targets.shape[1:])
    if size == 1 or targets.dtype.kind in "US":
        return size == 1
    return compute_target_statistics(targets, ClassAxis(size)).is_one_hot


TASK = ClassifyTask()
