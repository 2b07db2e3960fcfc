"""Chooses the tensors to distill, and pairs each of the student's with one of the teacher's."""

from collections.abc import Sequence
from typing import NamedTuple

from ...analysis.gradient_flow import find_output_decision
from ...analysis.layers import iter_layers
from ...analysis.model_info import ModelInfo
from ...circle.metadata_reader import has_class_names
from ...data.dataset import Dataset
from ...data.ports import squeeze_shape
from ...errors import DataError
from ...graph.ir import format_shape
from ...kernels.arrays import Shape
from ...messages import SILENT, Notifier
from ...state import ModelState
from ..outputs.class_names import format_list, match_class_names
from ..outputs.description import OutputInfo, find_trainable_outputs

_CLASS_NAMES_SHOWN = 5


class OutputPair(NamedTuple):
    """An output of the student, and the teacher's output that it learns to match."""

    student: OutputInfo
    teacher: OutputInfo
    target_shape: Shape  # One sample of the teacher's output, resized to fit the student's.
    # The student's index of each of the teacher's classes. Empty if their classes are the same.
    class_map: Sequence[int] = ()


def find_distillation_tensors(model: ModelInfo, loss_at: Sequence[str]) -> list[int]:
    """Return the tensors to distill: the differentiable outputs, or a detector's before NMS."""
    if not loss_at and (detector := model.detector):
        return [*detector.tensors[1:], detector.boxes]
    graph = model.state.graph
    # There are no targets to go by, so choose as for a smoke run (the `True`).
    outputs = find_trainable_outputs(model, loss_at, Dataset(), True, SILENT)
    trainable = [i for i in outputs if graph.tensors[i].is_real or find_output_decision(graph, i)]
    return trainable or outputs


def find_feature_tensor(state: ModelState) -> int:
    """Return the input of the model's last layer."""
    return list(iter_layers(state.graph))[-1].input


def pair_outputs(
    student_outputs: Sequence[OutputInfo], teacher_outputs: Sequence[OutputInfo], notifier: Notifier
) -> list[OutputPair]:
    """Pair outputs whose shapes and classes fit: first those of the same name, then in order.

    Outputs of the student that stay unpaired are reported. It is an error if all of them do.
    """
    pairs: list[OutputPair] = []

    def is_paired(output: OutputInfo) -> bool:
        return any(output is pair.student or output is pair.teacher for pair in pairs)

    for needs_same_name in True, False:
        for student in student_outputs:
            for teacher in teacher_outputs:
                if is_paired(student) or is_paired(teacher):
                    continue
                if needs_same_name and student.port.name != teacher.port.name:
                    continue
                if pair := _try_pair(student, teacher):
                    pairs.append(pair)
    if not pairs:
        raise DataError(
            f"the teacher gives {_describe_outputs(teacher_outputs)}, which does not fit the "
            f"model's {_describe_outputs(student_outputs)}. If only the classes differ, "
            "--num-classes auto takes the teacher's"
        )
    for output in student_outputs:
        if not is_paired(output):
            notifier.info(
                f"The teacher has nothing like the output '{output.port.name}', so it is left out."
            )
    return pairs


def format_first_classes(output: OutputInfo) -> str:
    """Return an output's first few class names in parentheses, for a message."""
    return f"({format_list(output.class_names[:_CLASS_NAMES_SHOWN])}, ...)"


def _try_pair(student: OutputInfo, teacher: OutputInfo) -> OutputPair | None:
    """Return the two outputs as a pair, or None if their classes or shapes do not fit."""
    class_map = _map_classes(student, teacher)
    if class_map is None:
        return None
    target_shape = student.port.sample_shape
    if class_map:
        target_shape = (*target_shape[:-1], len(class_map))
    teacher_shape = teacher.port.sample_shape
    has_same_shape = squeeze_shape(teacher_shape) == squeeze_shape(target_shape)
    if has_same_shape or _is_resizable(student, teacher_shape, target_shape):
        return OutputPair(student, teacher, target_shape, class_map)
    return None


def _map_classes(student: OutputInfo, teacher: OutputInfo) -> list[int] | None:
    """Return the student's index of each of the teacher's classes.

    Return an empty list if the classes are taken in their order, and None if they conflict.
    """
    student_names = list(student.class_names)
    teacher_names = list(teacher.class_names)
    student_shape = student.port.sample_shape
    teacher_shape = teacher.port.sample_shape
    both_are_named = has_class_names(student_names) and has_class_names(teacher_names)
    last_axes = (*student_shape[-1:], *teacher_shape[-1:])
    classes_are_last = last_axes == (len(student_names), len(teacher_names))
    if both_are_named and classes_are_last and student_names != teacher_names:
        indices = match_class_names(teacher_names, student_names)
        if len(indices) == len(set(teacher_names)):
            return [indices[name] for name in teacher_names]
        return None

    # After `--add-classes`, the student has the teacher's classes followed by new ones.
    extends_teacher = (
        bool(teacher_names)
        and student_names[: len(teacher_names)] == teacher_names
        and student_shape[-1:] > teacher_shape[-1:]
    )
    if extends_teacher and len(squeeze_shape(student_shape)) == 1:
        return list(range(teacher_shape[-1]))
    return []


def _is_resizable(student: OutputInfo, teacher_shape: Shape, target_shape: Shape) -> bool:
    """Return whether both shapes are feature maps with the same number of channels."""
    if not len(teacher_shape) == len(target_shape) == 3:
        return False
    is_channels_first = student.head.class_axis and student.head.class_axis.inner > 1
    channel_axis = 0 if is_channels_first else 2
    return teacher_shape[channel_axis] == target_shape[channel_axis]


def _describe_outputs(outputs: Sequence[OutputInfo]) -> str:
    """Return the outputs' names, shapes and first classes, for a message."""
    descriptions = []
    for output in outputs:
        description = f"'{output.port.name}' {format_shape(output.port.sample_shape)}"
        if has_class_names(output.class_names):
            description += f" {format_first_classes(output)}"
        descriptions.append(description)
    return " and ".join(descriptions)
