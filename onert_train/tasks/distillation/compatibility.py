"""Compares a student with its teacher, to share inputs and metadata where the two agree."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...analysis.layers import match_layers
from ...circle.dataset_metadata import InputScaling, Preprocessing
from ...circle.metadata_reader import has_class_names
from ...data.dataset import Dataset
from ...data.feed import Feed
from ...data.sampler import Field
from ...graph.ir import Graph
from ...state import ModelState
from .teacher import Teacher


def is_same_network(student: ModelState, teacher: Teacher) -> bool:
    """Return whether both have the same input shapes and layers, apart from a new head.

    A quantized model and its float source do, for example.
    """
    teacher_graph = teacher.state.graph
    if len(student.graph.inputs) != len(teacher_graph.inputs):
        return False
    for student_input, teacher_input in _match_inputs(student, teacher).items():
        if student.graph.tensors[student_input].shape != teacher_graph.tensors[teacher_input].shape:
            return False
    return bool(match_layers(student, teacher.state, student.new_head))


def has_same_input_scaling(student: ModelState, teacher: Teacher) -> bool:
    """Return False only if both models state how an input is normalized, and they differ."""
    for student_input, teacher_input in _match_inputs(student, teacher).items():
        first = _read_input_scaling(student, student_input)
        second = _read_input_scaling(teacher.state, teacher_input)
        if not (first and second):
            continue
        # As sets, one value for all channels equals that value repeated for each.
        if set(first.mean) != set(second.mean) or set(first.std) != set(second.std):
            return False
    return True


def adapt_options_to_teacher(dataset: Dataset, teacher: Teacher) -> Dataset:
    """Return the dataset without the options that are the student's, if the teacher has its own.

    A pixel range or a sample rate describes one model, and another network may take another.
    """
    state = teacher.state
    index = state.graph.inputs[0]
    options = dataset.options
    scaling = _read_input_scaling(state, index)
    has_pixels = any(column.dtype == np.uint8 for _, column in dataset.inputs[:1])
    if scaling and scaling.is_for_pixels and (has_pixels or options.has_pixel_range):
        options = replace(options, mean=None, std=None, has_pixel_range=None)
    stored = state.input_preprocessing(index)
    if stored.sample_rate or stored.frontend or state.description.sample_rates.get(index):
        options = replace(options, sample_rate=None, frontend=None)
    return replace(dataset, options=options)


def share_input_feeds(
    student: ModelState, teacher: Teacher, feeds: Mapping[Field, Feed]
) -> dict[Field, Feed]:
    """Return the student's input feeds under the fields of a teacher that is the same network."""
    student_inputs = {value: key for key, value in _match_inputs(student, teacher).items()}
    teacher_feeds = {}
    for role in "input", "shape":
        for teacher_input in teacher.state.graph.inputs:
            student_field = Field(role, student_inputs[teacher_input])
            if student_field in feeds:
                teacher_feeds[Field(role, teacher_input)] = feeds[student_field]
    return teacher_feeds


def inherit_teacher_metadata(student: ModelState, teacher: Teacher, dataset: Dataset) -> ModelState:
    """Return the student with the teacher's class names and preprocessing, where it has none.

    Converters often lose this metadata. Preprocessing is inherited only from the same network.
    """
    class_names = _find_missing_class_names(student, teacher)
    preprocessing = _find_missing_preprocessing(student, teacher, dataset)
    if preprocessing and not is_same_network(student, teacher):
        preprocessing = {}
    return student.with_metadata(class_names, preprocessing, {})


def _find_missing_class_names(student: ModelState, teacher: Teacher) -> dict[int, Sequence[str]]:
    """Return the teacher's class names for the student's unnamed outputs of the same size."""
    graph = teacher.state.graph
    outputs = _match_tensors(student.graph, student.graph.outputs, graph, graph.outputs)
    class_names: dict[int, Sequence[str]] = {}
    for student_output, teacher_output in outputs.items():
        student_names = student.labels(student_output)
        teacher_names = teacher.state.labels(teacher_output)
        if has_class_names(student_names) or not has_class_names(teacher_names):
            continue
        student_shape = student.report.shapes[student_output]
        teacher_shape = teacher.state.report.shapes[teacher_output]
        if len(student_names) == len(teacher_names) or student_shape[-1:] == teacher_shape[-1:]:
            class_names[student_output] = teacher_names
    return class_names


def _find_missing_preprocessing(
    student: ModelState, teacher: Teacher, dataset: Dataset
) -> dict[int, Preprocessing]:
    """Return the teacher's preprocessing of each input, as far as the student states none."""
    missing = {}
    for student_input, teacher_input in _match_inputs(student, teacher).items():
        is_quantized = student.graph.tensors[student_input].quantization
        has_range = is_quantized or _read_input_scaling(student, student_input)
        scaling = None
        if not (has_range or dataset.options.has_scaling):
            scaling = _read_input_scaling(teacher.state, teacher_input)
        inherited = teacher.state.input_preprocessing(teacher_input)._replace(scaling=scaling)
        if any(inherited):
            missing[student_input] = inherited.updated_with(
                student.input_preprocessing(student_input)
            )
    return missing


def _read_input_scaling(state: ModelState, index: int) -> InputScaling | None:
    """Return the scaling that training recorded for an input, or else that of TFLite metadata."""
    if scaling := state.input_preprocessing(index).scaling:
        return scaling
    if index not in state.description.normalizations:
        return None
    mean, std = (tuple(np.ravel(part).tolist()) for part in state.description.normalizations[index])
    return InputScaling(mean, std, data_mean=0, data_std=0, is_for_pixels=True)


def _match_inputs(student: ModelState, teacher: Teacher) -> dict[int, int]:
    """Map each of the student's inputs to the teacher's."""
    graph = teacher.state.graph
    return _match_tensors(student.graph, student.graph.inputs, graph, graph.inputs)


def _match_tensors(
    student: Graph, student_tensors: Sequence[int], teacher: Graph, teacher_tensors: Sequence[int]
) -> dict[int, int]:
    """Map each student tensor to the teacher tensor of the same name, and the rest in order."""
    teacher_by_name = {
        name: index
        for index in teacher_tensors
        for name in teacher.names(index)
        if not name.startswith("%")  # Such a name is only the tensor's index.
    }
    matches = {}
    for index in student_tensors:
        if shared_names := [name for name in student.names(index) if name in teacher_by_name]:
            matches[index] = teacher_by_name[shared_names[0]]
    student_rest = [index for index in student_tensors if index not in matches]
    teacher_rest = [index for index in teacher_tensors if index not in matches.values()]
    return matches | dict(zip(student_rest, teacher_rest, strict=False))
