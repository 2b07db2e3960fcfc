"""Reorders a teacher's classes by name, in outputs that hold more than one score per class."""

import math
from collections.abc import Sequence

import numpy as np

from ...analysis.model_info import ModelInfo
from ...circle.metadata_reader import has_class_names
from ...errors import DataError
from ...kernels.arrays import Array
from ..outputs.class_names import format_list, match_class_names
from ..outputs.description import OutputInfo
from .pairing import OutputPair

_YOLO_BOX_VALUES = 4  # In a YOLO's output, they come before the class scores.


def find_teacher_order(pair: OutputPair, student: ModelInfo, teacher: ModelInfo) -> Array | None:
    """Return the flat indices that put a teacher's target into the student's order of classes.

    The result is None if the order is the same, or if the pair's `class_map` handles it.
    """
    student_names, first_class = _locate_classes(student, pair.student)
    teacher_names, _ = _locate_classes(teacher, pair.teacher)
    if pair.class_map or not (has_class_names(student_names) and has_class_names(teacher_names)):
        return None
    if list(student_names) == list(teacher_names):
        return None
    matches = match_class_names(student_names, teacher_names)
    if len(matches) != len(student_names) or len(student_names) != len(teacher_names):
        raise DataError(
            f"the teacher has the classes {format_list(teacher_names)}, but the model has "
            f"{format_list(student_names)}; --num-classes auto without labels takes the teacher's"
        )
    order = [*range(first_class), *(first_class + matches[name] for name in student_names)]
    shape = pair.target_shape
    axes = [axis for axis, size in enumerate(shape) if size == len(order)]
    if not axes:
        return None
    class_axis = pair.student.head.class_axis
    is_channels_first = class_axis is not None and class_axis.inner > 1
    positions = np.arange(math.prod(shape)).reshape(shape)
    return positions.take(order, axes[0] if is_channels_first else axes[-1]).ravel()


def _locate_classes(model: ModelInfo, output: OutputInfo) -> tuple[Sequence[str], int]:
    """Return the names of the classes in an output, and how many values come before them."""
    detector = model.detector
    if detector is None:
        return output.class_names, 0
    names = model.state.labels(detector.class_output)[: detector.num_classes]
    if output.port.index == detector.scores:
        return names, detector.num_background
    if output.port.index == detector.boxes and detector.box_encoding is None:
        return names, _YOLO_BOX_VALUES
    return (), 0
