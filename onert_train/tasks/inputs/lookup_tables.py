"""Finding the inputs that index a lookup table, as token ids index an embedding table.

A program is the compiled model: a list of nodes, which read and write symbolic `Value`s.
"""

from ...compiler.program import Program
from ...graph.ops.logic import Cast
from ...graph.ops.lookup import Lookup
from ...graph.ops.slicing import Unpack
from ...graph.ops.views import View


def find_table_sizes(program: Program) -> dict[int, int]:
    """Return the number of rows of the table that each input indexes, by the input's tensor index.

    Only inputs whose values reach a lookup unchanged are listed. If an input indexes several
    tables, the smallest counts.
    """
    # For each value that is only a reshaped, cast or unpacked input, that input's tensor index.
    source_inputs = {value: value.tensor for value in program.inputs}
    sizes: dict[int, int] = {}
    for node in program.nodes:
        if isinstance(node.op, View | Cast | Unpack):
            for output in node.outputs:
                source_inputs[output] = source_inputs.get(node.operand())
        # `limits` has the size of each indexed axis, so this is a lookup along one axis.
        elif isinstance(node.op, Lookup) and len(node.op.limits) == 1:
            input_index = source_inputs.get(node.operand(node.op.index_slot))
            if input_index is not None:
                row_count = node.op.limits[0]
                sizes[input_index] = min(sizes.get(input_index, row_count), row_count)
    return sizes
