"""`--io-type`: changes the type of a quantized model's inputs and outputs."""

import numpy as np

from ...circle.dataset_metadata import InputScaling, Preprocessing
from ...circle.writer import write_with_required_versions
from ...errors import ModelError, SettingsError
from ...graph.ir import Graph
from ...graph.ops import get_op_def, op_label
from ...graph.ops.base import Decision
from ...settings import IOType
from ...state import ModelState
from ..export import reload_model
from ..structure.editing import fold_shape_operators, reload_with_main_subgraph
from ..structure.input_size import find_image_axes
from .full_integer import (
    ActivationRanges,
    list_float_operators,
    quantize_float_operators,
    with_io_type,
)

_MAX_LISTED_OPERATORS = 8


def prepare_for_io_type(state: ModelState, io_type: IOType) -> ModelState:
    """Return the model as a new file. Integer I/O gets fixed shapes, as an NPU needs them."""
    if len(state.graph.entries) > 1:
        raise SettingsError(f"--io-type cannot change {state.name}, which has several signatures")
    return fold_shape_operators(state, keeps_dynamic_batch=io_type == "float32")


def convert_io(state: ModelState, io_type: IOType, ranges: ActivationRanges) -> ModelState:
    """Return a quantized model, from `prepare_for_io_type`, with this type of inputs and outputs.

    `ranges` let operators that are still in float be quantized. If one remains, integer I/O is
    refused, since its purpose is a device without floating point.
    """
    graph = state.file.subgraphs[0]
    if io_type != "float32":
        if not any(graph.tensors[index].quantization for index in graph.producers):
            raise SettingsError(
                f"--io-type {io_type} needs quantized activations, which {state.name} lacks; give "
                "--quantize int8"
            )
        graph = quantize_float_operators(graph, ranges)
        for subgraph in graph, *state.file.subgraphs[1:]:
            _require_integer_operators(subgraph, io_type)
    state = reload_with_main_subgraph(state, with_io_type(graph, io_type))
    return reload_model(state, write_with_required_versions(state.file))


def _require_integer_operators(graph: Graph, io_type: IOType) -> None:
    # An SSD's post-processing has float outputs in every runtime, and nothing comes after it.
    operations = [
        operation
        for operation in list_float_operators(graph)
        if get_op_def(operation).decision is not Decision.DETECTIONS
    ]
    if operations:
        labels = [op_label(operation) for operation in operations[:_MAX_LISTED_OPERATORS]]
        if len(operations) > len(labels):
            labels.append(f"and {len(operations) - len(labels)} more")
        raise ModelError(
            f"--io-type {io_type} needs a model without float operators, but these cannot run in "
            f"8 bits: {', '.join(labels)}. Leave --io-type out to keep them in float"
        )


def record_pixel_ranges(state: ModelState) -> ModelState:
    """Store the scaling that an 8-bit image input implies, which a float input no longer shows."""
    preprocessing = {}
    for index in state.graph.inputs:
        tensor = state.graph.tensors[index]
        if not (
            tensor.quantization and tensor.dtype.itemsize == 1 and find_image_axes(tensor.shape)
        ):
            continue
        if not state.input_preprocessing(index).scaling:
            mean = float(tensor.quantization.zero_point[0] - np.iinfo(tensor.dtype).min)
            std = 1 / float(tensor.quantization.scale[0])
            scaling = InputScaling((mean,), (std,), data_mean=0, data_std=0, is_for_pixels=True)
            preprocessing[index] = Preprocessing(scaling)
    return state.with_metadata({}, preprocessing, {})
