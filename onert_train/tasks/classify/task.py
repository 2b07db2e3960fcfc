"""The classification task."""

import math
from collections.abc import Sequence

from ...errors import DataError
from ..base import TaskContext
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


TASK = ClassifyTask()
