"""The model changes that users request, each as a function from one `ModelState` to the next.

These functions apply a graph transform and update the rest of the state to match: the class names,
the record of the new head and the record of the options that were applied. The head is the last
layer, and the tail is the operators after it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..analysis.detectors import Detector
from ..analysis.heads import find_class_output, find_head
from ..analysis.model_info import find_detector
from ..circle.metadata_reader import default_class_names
from ..compiler.graph_check import check_graph
from ..errors import SettingsError
from ..graph.ir import OMITTED, Graph, Operation
from ..graph.ops.base import find_stored_tensor
from ..graph.storage import with_values
from ..graph.traversal import downstream_of
from ..kernels.arrays import Array
from ..state import ModelState
from .export import reload_as_saved
from .head.detector import resize_detector_heads
from .head.extend import extend_head
from .head.replace import replace_head
from .quantization.dequantize import convert_to_float32


def dequantize_model(state: ModelState) -> ModelState:
    """Return the model with all weights and activations in float32."""
    return state.with_graph(convert_to_float32(state.graph), dequantize=True)


def with_constants(state: ModelState, values: Mapping[int, Array], **edit: object) -> ModelState:
    """Return the model with these values stored in its constants, under their existing scales.

    `edit` names the option that caused the change, for `ModelState.edits`.
    """
    tensors = {index: with_values(state.graph.tensors[index], values[index]) for index in values}
    return state.with_graph(state.graph.with_edits(tensors), **edit)


def with_new_head(
    state: ModelState, loss_at: str | None, num_classes: int, seed: int
) -> ModelState:
    """Return the model with a freshly initialized head, and placeholder names for its classes.

    `loss_at` names the tensor whose head is replaced. Without it, a detector gets new class heads
    and any other model must have a single output.
    """
    if num_classes < 1:
        raise SettingsError(f"--num-classes must be 1 or more, not {num_classes}")
    names = default_class_names(num_classes)
    if not loss_at and (detector := find_detector(state)):
        return _with_detector_classes(state, detector, names, seed, keeps_classes=False)
    output = find_class_output(state, loss_at)
    graph = replace_head(state.graph, output, num_classes, seed)
    head, tail = find_head(graph, output)
    return _record_new_head(
        state.with_graph(graph), [head, *tail], output, names, keeps_classes=False
    )


def _with_detector_classes(
    state: ModelState, detector: Detector, names: Sequence[str], seed: int, keeps_classes: bool
) -> ModelState:
    if detector.is_end_to_end:  # It gets a new file, which must have the edits so far.
        state = reload_as_saved(state)
        detector = find_detector(state) or detector
    state, heads = resize_detector_heads(state, detector, len(names), keeps_classes, seed)
    operations = [state.graph.producers[index] for index in heads]
    return _record_new_head(state, operations, detector.class_output, names, keeps_classes)


def with_extended_head(state: ModelState, loss_at: str | None, names: Sequence[str]) -> ModelState:
    """Return the model with classes appended to its head. `names` has the old, then the new."""
    if not loss_at and (detector := find_detector(state)):
        return _with_detector_classes(state, detector, names, 0, keeps_classes=True)
    output = find_class_output(state, loss_at)
    edited = state.with_graph(extend_head(state.graph, output, len(names)))
    head, tail = find_head(edited.graph, output)
    return _record_new_head(edited, [head, *tail], output, names, keeps_classes=True)


def with_max_detections(
    state: ModelState, post_process: Operation, max_detections: int
) -> ModelState:
    """Return the detector with a post-processing operator that outputs `max_detections` boxes."""
    options = {**post_process.options, "max_detections": max_detections}
    graph = state.graph.with_edits({}, [replace(post_process, options=options)])
    # Clear the shapes after the operator, infer them again, and store those that the file stated.
    # A tensor's `signature` is its shape with -1 on dynamic axes.
    shapeless = {
        index: replace(graph.tensors[index], shape=(), signature=None)
        for index in downstream_of(graph, post_process.outputs)
    }
    shapes = check_graph(graph.with_edits(shapeless)).shapes
    resized = {
        index: replace(tensor, shape=shapes[index])
        for index, tensor in shapeless.items()
        if graph.tensors[index].shape
    }
    return state.with_graph(graph.with_edits(resized))


def list_stored_inputs(graph: Graph, operations: Sequence[Operation]) -> frozenset[int]:
    inputs = [index for operation in operations for index in operation.inputs if index != OMITTED]
    return frozenset(find_stored_tensor(graph, index) for index in inputs)


def _record_new_head(
    state: ModelState,
    operations: Sequence[Operation],
    output: int,
    names: Sequence[str],
    keeps_classes: bool,
) -> ModelState:
    """Mark the inputs of `operations` as the new head, and reset the classes of `output`."""
    edits = dict(state.edits)
    if keeps_classes:
        edits["add_classes"] = True
    else:
        edits.pop("add_classes", None)
        edits["num_classes"] = len(names)
    return replace(
        state,
        edits=edits,
        new_head=list_stored_inputs(state.graph, operations),
        class_names={**state.class_names, output: names},
        class_colours={**state.class_colours, output: ()},
    )
