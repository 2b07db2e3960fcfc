"""Reads the classes of a dataset's samples as the data gives them, whatever the model's are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...analysis.detectors import find_last_computation
from ...data.columns import Column
from ...data.image.boxes import BoxColumn
from ...data.labels import factorize_labels, find_class_names
from ...data.targets import ClassAxis, compute_target_statistics
from ...graph.ops import get_op_def
from ...graph.ops.base import ValueEffect
from ...kernels.arrays import Array
from ...tasks.base import TaskContext


class SampleClasses(NamedTuple):
    """Pairs of a sample's index and the name of a class that it has."""

    rows: Array
    names: Array


def read_classes(targets: Column | None, context: TaskContext) -> SampleClasses | None:
    """Return the classes of labels, of a column per class or of boxes, or else None."""
    known_names = context.class_names
    if isinstance(targets, BoxColumn):
        rows = np.repeat(np.arange(len(targets)), np.diff(targets.starts))
        return SampleClasses(rows, targets.labels.read_all())
    if targets is None or not targets.has_values or len(targets.shape) > 2:
        return None
    width = targets.shape[1] if len(targets.shape) == 2 else 1
    if not find_class_names(targets) and _are_numbers_quantities(context):
        return None
    if targets.dtype.kind in "US":
        names, codes = factorize_labels(targets)
        return SampleClasses(np.arange(len(targets)), names[codes.ravel()]) if width == 1 else None
    if width > 1:
        if not compute_target_statistics(targets, ClassAxis(width)).is_binary:
            return None
        rows, indices = np.nonzero(targets.read_all())
        return SampleClasses(rows, _name_indices(indices, targets.names or known_names))
    values = targets.read_all().ravel()
    if (values != np.rint(values)).any():
        return None
    return SampleClasses(np.arange(len(values)), _name_indices(values.astype(int), known_names))


def _are_numbers_quantities(context: TaskContext) -> bool:
    """Return whether `--task` names no classifier, or else the model outputs one plain number."""
    if task := context.named_task:
        return not task.predicts_classes
    graph = context.state.graph
    last = find_last_computation(graph, graph.outputs[0])
    is_probability = last and get_op_def(last).effect is ValueEffect.TO_PROBABILITIES
    output = graph.tensors[graph.outputs[0]]
    return output.is_real and output.shape[-1:] == (1,) and not is_probability


def _name_indices(indices: Array, names: Sequence[str]) -> Array:
    distinct, codes = np.unique(indices, return_inverse=True)
    labels = [names[i] if 0 <= i < len(names) else str(i) for i in distinct.tolist()]
    return np.array(labels, str)[codes]
