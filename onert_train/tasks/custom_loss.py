"""Objectives for outputs whose loss is a Python function that the user supplies.

An objective is one term of the total loss. A feed converts a column (one input or target of all
samples) to batches.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..data import synthetic
from ..data.arrays.feed import ArrayFeed
from ..data.columns import Column, require_numeric
from ..data.feed import Feed
from ..data.labels import encode_labels, find_class_names
from ..data.sampler import Field
from ..settings import DEFAULT_BATCH_SIZE, BatchLoss
from .base import TaskContext
from .losses.custom import BatchFunctionLoss, FunctionLoss
from .objective import FedObjective, Feeds, Objective, target_field
from .outputs.class_names import assign_class_names, count_classes, match_class_names
from .outputs.description import OutputInfo


@dataclass(frozen=True, eq=False, kw_only=True)
class CustomObjective(Objective):
    """An objective with a user's loss function, and no metrics."""

    def make_feed(self, column: Column, inputs: Feeds) -> Feed:
        """Return a feed that keeps the targets' shape and integer type. Floats become float32."""
        column = require_numeric(encode_labels(column, self.class_names))
        dtype = np.float32 if column.dtype.kind == "f" else column.dtype
        return ArrayFeed(column, column.shape[1:], dtype)


def make_custom_objectives(
    context: TaskContext, outputs: Sequence[OutputInfo], extra_targets: Mapping[Field, Column]
) -> list[FedObjective]:
    """Return an objective for each loss function.

    A function that is the whole `loss` setting gets all outputs together. A function that is given
    for one output gets that output alone.
    """
    with_function = [output for output in outputs if callable(output.loss)]
    if callable(context.settings.loss):
        return [_make_objective(context, with_function, extra_targets)]
    return [_make_objective(context, [output], extra_targets) for output in with_function]


def _make_objective(
    context: TaskContext, outputs: Sequence[OutputInfo], extra_targets: Mapping[Field, Column]
) -> FedObjective:
    """Return one objective whose function gets these outputs, their targets and the extra ones."""
    function = outputs[0].loss
    assert callable(function)
    columns: dict[Field, Column] = {}
    for output in outputs:
        if context.synthetic_samples:
            columns[target_field(output.port)] = synthetic.make_random_targets(
                output.port, context.synthetic_samples, context.settings.seed, is_binary=False
            )
        elif output.targets is not None:
            columns[target_field(output.port)] = output.targets
    columns.update(extra_targets)
    class_names = context.class_names
    for output in outputs:
        if names := _resolve_class_names(context, output):
            class_names = names
            break
    loss = FunctionLoss(function)
    if isinstance(function, BatchLoss):
        loss = BatchFunctionLoss(function, context.settings.batch_size or DEFAULT_BATCH_SIZE)
    objective = CustomObjective(
        name="+".join(output.port.name for output in outputs),
        ports=[output.port for output in outputs],
        fields=list(columns),
        loss=loss,
        class_names=tuple(class_names),
    )
    return objective, objective.make_feeds(columns, {})


def _resolve_class_names(context: TaskContext, output: OutputInfo) -> list[str]:
    """Return the class names if the targets are names, or else nothing.

    The output need not have an element per class, so the data decides how many classes there are.
    """
    if output.targets is None:
        return []
    data_names = find_class_names(output.targets)
    if not data_names:
        return []
    known_names = context.class_names
    are_from_user = bool(known_names)
    if not are_from_user:
        matches = match_class_names(data_names, output.class_names)
        if len(matches) == len(data_names):
            known_names = list(output.class_names)
    count = len(known_names) or count_classes(data_names)
    return assign_class_names(output.targets, known_names, count, are_from_user, context.notifier)
