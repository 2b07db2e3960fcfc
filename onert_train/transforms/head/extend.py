"""Appends classes to a classifier's head, and keeps the weights of the existing classes.

The head is the last layer, and the tail is the operators after it.
"""

from dataclasses import replace

import numpy as np

from ...analysis.heads import find_head
from ...errors import SettingsError
from ...graph.ir import OMITTED, Graph, Tensor
from ...graph.ops import get_op_def
from ...graph.ops.base import find_stored_tensor
from ...graph.storage import real_values, with_values
from ...kernels.arrays import Array
from ..biases import make_zero_bias
from .replace import replace_head


def extend_head(graph: Graph, output: int, num_classes: int) -> Graph:
    """Return the graph with the head before `output` grown to `num_classes` classes in total.

    A new class starts with the mean weights of the old ones, so it is never the most likely.
    """
    old_head, old_tail = find_head(graph, output)
    _, weights_slot, bias_slot = get_op_def(old_head).layer_slots
    # Replacing the head gives the right shapes. The old ranges and values are then put back.
    resized = replace_head(graph, output, num_classes, seed=0)
    head, tail = find_head(resized, output)
    if graph.tensors[old_head.outputs[0]].shape[-1:] == (1,):
        raise SettingsError("--add-classes needs an output for each class, but this head has one")

    tensors = _restore_activation_ranges(graph, resized)
    for old_operation, operation in zip((old_head, *old_tail), (head, *tail), strict=True):
        for old_input, new_input in zip(old_operation.inputs, operation.inputs, strict=False):
            if old_input == OMITTED:
                continue
            old = graph.tensors[find_stored_tensor(graph, old_input)]
            index = find_stored_tensor(resized, new_input)
            if old.data is not None and old.is_real and old.shape != resized.tensors[index].shape:
                tensors[index] = _pad_with_mean(old, resized.tensors[index])
    if old_head.input(bias_slot) == OMITTED:  # The new bias must match the restored weight scales.
        weights = tensors[find_stored_tensor(resized, head.inputs[weights_slot])]
        bias = head.inputs[bias_slot]
        tensors[bias] = make_zero_bias(resized.tensors[bias].name, resized, head, weights)
    return resized.with_edits(tensors)


def _restore_activation_ranges(original: Graph, resized: Graph) -> dict[int, Tensor]:
    """Return the activations of `resized` whose quantization changed, with the original one."""
    return {
        index: replace(new, quantization=old.quantization)
        for index, (old, new) in enumerate(zip(original.tensors, resized.tensors, strict=False))
        if new.data is None and new.quantization is not old.quantization
    }


def _pad_with_mean(old: Tensor, new: Tensor) -> Tensor:
    """Return `new` filled with the values of `old`, and with their mean for the added classes."""
    padding = [(0, after - before) for before, after in zip(old.shape, new.shape, strict=True)]
    values = np.pad(real_values(old), padding, "mean")
    quantization = old.quantization
    if not (quantization and new.quantization):
        return with_values(new, values)
    num_scales = quantization.scale.size
    if num_scales > 1:  # The added channels take the largest scale, under which any mean fits.
        num_added = new.shape[quantization.axis] - num_scales
        channels: Array = np.r_[:num_scales, [int(quantization.scale.argmax())] * num_added]
        quantization = replace(
            quantization,
            scale=quantization.scale[channels],
            zero_point=quantization.zero_point[channels],
        )
    # `with_values` avoids the type's minimum, such as -128, unless the tensor's data has it, so it
    # gets the old data. Packed data, such as int4, is left out: it does not fit the new shape.
    old_data = None if old.stored_as else old.data
    return with_values(replace(new, data=old_data), values, quantization)
