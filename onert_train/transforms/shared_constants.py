"""Undoes a converter's deduplication of constants, so that each parameter trains on its own.

For example, a converter stores the all-zero biases of several layers as one tensor.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..analysis.parameters import ClassifiedConstants, ConstantUse, Parameter
from ..analysis.weight_names import split_tensor_name
from ..graph.ir import Graph
from ..graph.storage import real_values
from .graph_editor import GraphEditor, float_constant


def split_shared_constants(
    graph: Graph, constants: ClassifiedConstants, parameters: Sequence[Parameter]
) -> tuple[Graph, list[Parameter]]:
    """Give each of `parameters` a tensor that nothing unrelated reads.

    Returns the new graph, and the same parameters with their tensors and operators in that graph.
    """
    editor = GraphEditor(graph)
    occupied = _tensors_with_other_uses(graph, constants, parameters)
    indices = []
    for parameter in parameters:
        index = parameter.tensor
        operation, slot = parameter.uses[0]
        is_read_directly = operation.inputs[slot] == index
        if parameter.needs_split and (index in occupied or not is_read_directly):
            tensor = graph.tensors[index]
            name = split_tensor_name(tensor.name, parameter)
            if is_read_directly:
                index = editor.add_tensor(replace(tensor, name=name))
            else:
                # A copy in the stored type would need a new Dequantize operator, which would shift
                # the indices of the other operators.
                index = editor.add_tensor(float_constant(name, real_values(tensor)))
            for use in parameter.uses:
                editor.set_input(use.operation, use.slot, index)
        occupied.add(index)
        indices.append(index)

    edited = editor.build()
    split = []
    for parameter, index in zip(parameters, indices, strict=True):
        uses = tuple(ConstantUse(edited.operations[op.index], slot) for op, slot in parameter.uses)
        split.append(replace(parameter, tensor=index, uses=uses))
    return edited, split


def _tensors_with_other_uses(
    graph: Graph, constants: ClassifiedConstants, parameters: Sequence[Parameter]
) -> set[int]:
    """Return the tensors whose values something other than `parameters` depends on.

    That includes the `escaping` ones, which go to an output, a variable or an unknown operator.
    """
    tensors = {parameter.tensor for parameter in set(constants.parameters).difference(parameters)}
    parameter_uses = {use for parameter in constants.parameters for use in parameter.uses}
    for parameter in parameters:
        if not parameter_uses.issuperset(graph.consumers[parameter.tensor]):
            tensors.add(parameter.tensor)
    return tensors | constants.escaping
