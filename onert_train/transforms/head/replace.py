"""Replaces a model's head with a freshly initialized one for another number of classes.

The new weights are stored in the same way as the old ones: float32, float16 or quantized.

The head is the last layer, and the tail is the operators after it. A `ClassAxisTracker` knows which
tensors hold class scores, and where (`layouts`). `repeats` is a detector's anchors per position.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ...analysis.activation_ranges import find_shared_scale_group
from ...analysis.class_axis import ClassAxisTracker, untrackable_error
from ...analysis.heads import find_head
from ...compiler.graph_check import check_graph
from ...errors import ModelError, SettingsError
from ...graph.bit_packing import integer_limits, pack_values
from ...graph.ir import OMITTED, Graph, Operation, Quantization, Tensor
from ...graph.ops import get_op_def, op_label
from ...graph.ops.base import ParameterRole, ValueEffect, find_stored_tensor
from ...graph.storage import quantization_for_values, with_values
from ...kernels.arrays import Array
from ..biases import make_zero_bias
from ..graph_editor import GraphEditor, decoding_chain, float_constant
from .resize import resize_class_axis, set_shape_input

# Near zero, so that the first gradients do not disturb a pretrained backbone.
_INITIAL_WEIGHT_STD = 1e-3
_INITIAL_WEIGHT_SCALE = 1e-6  # A tiny quantization scale, which is then widened to fit the weights.
_CHANNEL_AXIS = 3  # In NHWC.


def replace_head(graph: Graph, output: int, num_classes: int, seed: int) -> Graph:
    """Return the graph with a new head for `num_classes` classes before `output`."""
    head, tail = find_head(graph, output)
    old_num_classes = check_graph(graph).shapes[head.outputs[0]][-1]
    bias = np.zeros(num_classes, np.float32)
    editor, tracker = replace_layers(graph, [head], tail, old_num_classes, bias, seed)
    logits = []
    for operation in head, *tail:
        if get_op_def(operation).effect is ValueEffect.TO_PROBABILITIES:
            break  # Probabilities keep their range.
        if operation.outputs[0] in tracker.layouts:
            logits.append(operation.outputs[0])
    edited = _reset_logit_ranges(editor.build(), logits)
    check_shapes(edited, tracker, num_classes)
    return edited


def replace_layers(
    graph: Graph,
    heads: Sequence[Operation],
    tail: Sequence[Operation],
    old_num_classes: int,
    bias: Array,
    seed: int,
) -> tuple[GraphEditor, ClassAxisTracker]:
    """Reinitialize `heads` with one class per element of `bias`, and resize `tail` to match."""
    num_classes = len(bias)
    editor = GraphEditor(graph, edited_together=heads)
    tracker = ClassAxisTracker(graph, check_graph(graph).shapes, old_num_classes, heads, tail)
    if pinned := graph.pinned.intersection(tracker.layouts):
        raise SettingsError(
            f"--num-classes cannot resize {graph.describe(next(iter(pinned)))}, which passes to "
            "another subgraph or time step"
        )
    for head in heads:
        repeats = tracker.layouts[head.outputs[0]].repeats
        _reinitialize_layer(editor, head, np.tile(bias, repeats), seed)
    for operation in tail:
        layout = tracker.layouts.get(operation.outputs[0])
        if layout and get_op_def(operation).is_arithmetic:
            old_size = layout.repeats * old_num_classes
            _reset_per_class_operands(editor, operation, old_size, layout.repeats * num_classes)
    resize_class_axis(editor, tracker, num_classes)
    return editor, tracker


def check_shapes(graph: Graph, tracker: ClassAxisTracker, num_classes: int) -> None:
    """Raise `SettingsError` unless shape inference on the edited graph gives the planned shapes."""
    try:
        shapes = check_graph(graph).shapes
    except ModelError as error:
        message = f"--num-classes cannot follow the classes to the output: {error}"
        raise SettingsError(message) from None
    for index in tracker.layouts:
        if shapes[index] != tracker.resized_shape(index, num_classes):
            raise untrackable_error(graph.producers[index])


def _reset_logit_ranges(graph: Graph, logits: Collection[int]) -> Graph:
    """Give 8-bit logits the narrow range [-1, 1), which later grows to what training measures."""
    tensors = {}
    for index in logits:
        dtype = graph.tensors[index].dtype
        if dtype.itemsize != 1:
            continue
        zero_point = np.full(1, np.iinfo(dtype).min + 128, np.int64)
        quantization = Quantization(np.full(1, 1 / 128, np.float32), zero_point)
        group = find_shared_scale_group(graph, index)
        # Skip a group that includes a constant, whose values may not fit the new range.
        if all(member in graph.producers for member in group):
            for member in group:
                tensors[member] = replace(graph.tensors[member], quantization=quantization)
    return graph.with_edits(tensors)


def _reinitialize_layer(editor: GraphEditor, head: Operation, bias: Array, seed: int) -> None:
    """Give the layer this bias, and small random weights with one filter per bias element."""
    _, weights_slot, _ = get_op_def(head).layer_slots
    shape = (len(bias), *editor.graph.tensors[head.inputs[weights_slot]].shape[1:])
    values = np.random.default_rng(seed).normal(0, _INITIAL_WEIGHT_STD, shape).astype(np.float32)
    set_layer_parameters(editor, head, values, bias)


def set_layer_parameters(
    editor: GraphEditor, head: Operation, filters: Array, bias: Array, keeps_scale: bool = False
) -> None:
    """Give a layer these filters and biases, of which there may be another number.

    With `keeps_scale`, filters that are unchanged keep their integers.
    """
    graph = editor.graph
    op_def = get_op_def(head)
    input_slot, weights_slot, bias_slot = op_def.layer_slots
    weights = _replace_constant(editor, head, weights_slot, filters, keeps_scale)
    has_bias = head.input(bias_slot) != OMITTED
    if has_bias and not graph.tensors[head.inputs[input_slot]].quantization:
        _replace_constant(editor, head, bias_slot, bias)
    elif has_bias or op_def.onert_takes_bias or bias.any():
        name = graph.tensors[head.inputs[bias_slot]].name if has_bias else f"{weights.name}/bias"
        zeros = make_zero_bias(name, graph, head, weights)
        editor.set_constant_input(head, bias_slot, with_values(zeros, bias))
    for slot in op_def.static:  # A transposed convolution takes its output shape as an input.
        set_shape_input(editor, head, slot, check_graph(graph).shapes, _CHANNEL_AXIS, len(bias))


def _replace_constant(
    editor: GraphEditor, operation: Operation, slot: int, values: Array, keeps_scale: bool = False
) -> Tensor:
    """Replace a constant input with `values`, which may have another shape.

    Returns the values as a tensor in the number type of the old constant.
    """
    graph = editor.graph
    # `stored` is the constant, and `decoded` the outputs of any Dequantize or Densify after it.
    *decoded, stored = decoding_chain(graph, operation.inputs[slot])
    old = graph.tensors[stored]
    can_overwrite = editor.can_overwrite(operation.inputs[slot])
    if old.positions is not None and decoded and can_overwrite:
        raise SettingsError(
            f"--num-classes cannot replace the sparse weights of {op_label(operation)}"
        )
    if old.quantization and old.quantization.block:
        raise SettingsError(
            f"--num-classes cannot replace the blockwise weights of {op_label(operation)}; add "
            "--dequantize"
        )
    tensor = _encode_like(old, values)
    is_per_tensor = old.quantization and old.quantization.scale.size == 1
    if keeps_scale and is_per_tensor and not old.stored_as:
        tensor = with_values(replace(tensor, data=old.data), values, old.quantization)
    if not decoded:
        editor.set_constant_input(operation, slot, tensor)
    elif can_overwrite:
        editor.tensors[stored] = tensor
        for index in decoded:
            resized = replace(graph.tensors[index], shape=values.shape, signature=None)
            editor.tensors[index] = resized
    else:  # The Dequantize is shared, so bypass it with a float constant.
        editor.set_constant_input(operation, slot, float_constant(old.name, values))
    return tensor


def _encode_like(template: Tensor, values: Array) -> Tensor:
    """Return a dense constant that stores `values` in the template's type, with fresh scales."""
    tensor = replace(template, shape=values.shape, signature=None, positions=None)
    if not template.quantization:
        return with_values(tensor, values)
    num_scales = len(values) if template.quantization.scale.size > 1 else 1
    zero_point = (sum(integer_limits(template)) + 1) // 2
    quantization = Quantization(
        np.full(num_scales, _INITIAL_WEIGHT_SCALE, np.float32),
        np.full(num_scales, zero_point, np.int64),
    )
    # Quantizing uses the type's minimum, such as -128, only if the tensor's data already has it.
    # A placeholder of ones therefore keeps the new weights symmetric, within -127..127.
    placeholder = pack_values(tensor, np.ones(values.shape, template.dtype))
    tensor = replace(tensor, data=placeholder, quantization=quantization)
    return with_values(tensor, values, quantization_for_values(tensor, values))


def _reset_per_class_operands(
    editor: GraphEditor, operation: Operation, old_size: int, new_size: int
) -> None:
    """Resize a per-class bias or scale that a separate operator applies, and set it to 0 or 1."""
    for slot, index in enumerate(operation.inputs):
        tensor = editor.graph.tensors[find_stored_tensor(editor.graph, index)]
        if tensor.data is not None and tensor.size == old_size and old_size > 1:
            shape = tuple(new_size if size == old_size else size for size in tensor.shape)
            neutral = 1 if ParameterRole.SCALE in get_op_def(operation).roles.values() else 0
            _replace_constant(editor, operation, slot, np.full(shape, neutral, np.float32))
