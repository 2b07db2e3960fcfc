"""The regression task."""

from collections.abc import Sequence

from ..base import TaskContext
from ..objective import FedObjective, Feeds
from ..outputs.description import OutputInfo
from ..standard import StandardTask
from .objective import make_regression


class RegressTask(StandardTask):
    """Trains each output to match numeric targets."""

    name = "regress"

    def matches(self, context: TaskContext) -> bool:
        """Match unless another task is named. This task is asked last, so it is the fallback."""
        return context.settings.task in (None, self.name)

    def make_objectives(
        self, context: TaskContext, outputs: Sequence[OutputInfo], inputs: Feeds
    ) -> Sequence[FedObjective]:
        return [make_regression(output, context) for output in outputs]


TASK = RegressTask()
